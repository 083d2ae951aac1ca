"""The display color of each class, which the review page, the reports and DICOM files share."""

import colorsys

Color = tuple[int, int, int]

# The palette of Okabe and Ito, which readers with color vision deficiency can tell apart. Its yellow marks questions.
PALETTE = ((230, 159, 0), (86, 180, 233), (0, 158, 115), (204, 121, 167), (0, 114, 178), (213, 94, 0))
GOLDEN_ANGLE_DEGREES = 137.508


def get_label_color(label_index: int) -> Color:
    """Return the sRGB color, from 0 to 255, of the model's label at the zero-based `label_index`."""
    if label_index < len(PALETTE):
        return PALETTE[label_index]
    hue = label_index * GOLDEN_ANGLE_DEGREES % 360 / 360
    red, green, blue = (round(255 * channel) for channel in colorsys.hls_to_rgb(hue, 0.55, 0.7))
    return red, green, blue
