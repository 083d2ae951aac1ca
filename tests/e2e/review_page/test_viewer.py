"""Orientation, aspect, navigation, display controls and layout, judged by the canvases' pixels."""

import numpy as np
import pytest
from nibabel.affines import apply_affine
from playwright.sync_api import expect
from scipy.spatial.transform import Rotation

from e2e.review_page.support import read_canvas, write_labeled_case

AXIAL_AXES = np.diag([-1.0, -1.0, 2.0])
GRID_AXES = {
    "axial": AXIAL_AXES,
    "flipped": np.diag([1.0, 1.0, -2.0]),
    "sagittal": np.array([[0, 0, 2.0], [-1.0, 0, 0], [0, -1.0, 0]]),
    "double-oblique": Rotation.from_euler("zx", [20, 18], degrees=True).as_matrix() @ AXIAL_AXES,
    "sheared": np.array([[-1.0, 0, 0], [0, -1.0, 0.7], [0, 0, 2.0]]),
}
SPHERE_RADIUS_MM = 14
# The markers at the left, right, top and bottom of each plane.
PLANE_MARKERS = {"axial": "RLAP", "coronal": "RLSI", "sagittal": "APSI"}


def write_sphere_case(studies, case_id, axes):
    """Write a labeled sphere around the origin, which is brighter towards the patient's left, front and head."""
    shape = (48, 48, 24)
    affine = np.eye(4)
    affine[:3, :3] = axes
    affine[:3, 3] = -axes @ (np.array(shape) - 1) / 2
    positions = apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    distances = np.linalg.norm(positions, axis=-1)
    voxels = (100 + positions @ [-2, 2, 2]) * np.clip((SPHERE_RADIUS_MM - distances) / 2 + 0.5, 0, 1)
    write_labeled_case(
        studies, case_id, voxels.astype(np.float32), (distances < SPHERE_RADIUS_MM).astype(np.uint8), affine
    )


def read_markers(review_page):
    return [review_page.page.text_content(f"#main-view .marker.{side}") for side in ("left", "right", "top", "bottom")]


@pytest.mark.parametrize("grid_name", GRID_AXES)
def test_planes_show_true_geometry(open_page, server, grid_name):
    write_sphere_case(server.studies, grid_name, GRID_AXES[grid_name])
    review_page = open_page(grid_name)
    review_page.wait_for("app.session.image.isComplete")
    review_page.press("m", "g")

    for plane_name, expected_markers in PLANE_MARKERS.items():
        review_page.click(f"[aria-label='Show the {plane_name} plane in the main view']")
        gray = read_canvas(review_page)[:, :, 0]
        rows, columns = np.nonzero(gray > 60)
        weights = gray[rows, columns]
        horizontal_trend = np.cov(columns, weights)[0, 1]
        vertical_trend = np.cov(rows, weights)[0, 1]
        minor_variance, major_variance = np.linalg.eigvalsh(np.cov(rows, columns))

        assert "".join(marker[0] for marker in read_markers(review_page)) == expected_markers
        assert np.sign(horizontal_trend) == (-1 if plane_name == "sagittal" else 1)
        assert vertical_trend < 0
        assert np.sqrt(major_variance / minor_variance) < 1.1


def test_oblique_markers_name_both_directions(open_page, server):
    write_sphere_case(server.studies, "oblique", GRID_AXES["double-oblique"])

    assert read_markers(open_page("oblique")) == ["RA", "LP", "ALS", "PRI"]


def test_case_opens_zoomed_on_target(open_page, server):
    label = np.zeros((200, 200, 4), np.uint8)
    label[20:30, 150:160, 1:3] = 1
    write_labeled_case(server.studies, "small target", label.astype(np.int16), label, np.diag([-1.0, -1.0, 3.0, 1.0]))

    review_page = open_page("small target")

    (left, _), (right, _) = review_page.locate_voxels([(20, 155, 1), (30, 155, 1)])
    assert right - left > 80
    assert label[review_page.get_crosshair()] == 1


def test_click_in_plane_view_moves_other_planes(phantom_page):
    initial_crosshair = phantom_page.get_crosshair()
    bounds = phantom_page.page.locator("#plane-views .viewport").first.bounding_box()

    phantom_page.page.mouse.click(bounds["x"] + bounds["width"] / 2 - 15, bounds["y"] + bounds["height"] / 2 + 15)

    i, j, k = phantom_page.get_crosshair()
    assert i < initial_crosshair[0]
    assert j > initial_crosshair[1]
    captions = [f"axial {k + 1}/6", f"coronal {j + 1}/64", f"sagittal {i + 1}/64"]
    expect(phantom_page.page.locator("#plane-views .caption")).to_have_text(captions)


def test_wheel_changes_slice(phantom_page):
    slice_index = phantom_page.get_crosshair()[2]
    phantom_page.page.hover("#main-view")

    phantom_page.page.mouse.wheel(0, -100)

    expect(phantom_page.page.locator("#main-view .caption")).to_have_text(f"axial {slice_index + 2}/6")


def test_zoom_keeps_point_under_pointer(phantom_page):
    voxels = [(20, 20, 2), (30, 20, 2)]
    anchor, neighbor = np.array(phantom_page.locate_voxels(voxels))
    phantom_page.page.mouse.move(*anchor)

    phantom_page.page.keyboard.down("Control")
    phantom_page.page.mouse.wheel(0, -400)
    expect(phantom_page.page.locator("#main-view .scale-bar")).to_have_text("20 mm")

    zoomed_anchor, zoomed_neighbor = np.array(phantom_page.locate_voxels(voxels))
    assert zoomed_anchor == pytest.approx(anchor, abs=2)
    assert zoomed_neighbor[0] - zoomed_anchor[0] > 2 * (neighbor[0] - anchor[0])


def drag_by(review_page, offset, button):
    start = np.array(review_page.locate_voxels([(20, 20, 2)])[0])
    review_page.page.mouse.move(*start)
    review_page.page.mouse.down(button=button)
    review_page.page.mouse.move(*(start + offset))
    review_page.page.mouse.up(button=button)
    review_page.wait_until_ready()
    return start


def test_middle_drag_pans(phantom_page):
    start = drag_by(phantom_page, [40, -30], "middle")

    assert phantom_page.locate_voxels([(20, 20, 2)])[0] == pytest.approx(start + np.array([40, -30]), abs=1)


def test_right_drag_changes_level(phantom_page):
    brightness = read_canvas(phantom_page).mean()

    drag_by(phantom_page, [0, -80], "right")

    assert read_canvas(phantom_page).mean() > brightness + 10


def test_ct_preset_maps_hounsfield_units(open_page, server):
    voxels = np.full((32, 32, 4), -1000, np.int16)
    voxels[8:24, 8:24] = 140
    write_labeled_case(server.studies, "ct", voxels, (voxels > 0).astype(np.uint8), np.eye(4))
    review_page = open_page("ct")
    review_page.press("m")

    review_page.page.select_option("#window-preset", "CT abdomen")
    review_page.wait_until_ready()

    assert read_canvas(review_page).max() == round(255 * (140 - (40 - 200)) / 400)


def count_colored_pixels(review_page):
    review_page.wait_until_ready()
    return np.sum(np.ptp(read_canvas(review_page), axis=2) > 20)


def test_outline_style_leaves_interior_gray(phantom_page):
    filled_count = count_colored_pixels(phantom_page)

    phantom_page.page.select_option("#mask-style", "outline")

    assert 0 < count_colored_pixels(phantom_page) < filled_count / 4


def test_opacity_changes_saturation(phantom_page):
    saturation = np.ptp(read_canvas(phantom_page), axis=2).mean()

    phantom_page.page.locator("#opacity").fill("1")
    phantom_page.wait_until_ready()

    assert np.ptp(read_canvas(phantom_page), axis=2).mean() > 2 * saturation


def test_hidden_classes_are_not_drawn(phantom_page):
    phantom_page.click("[aria-label='Hide liver']")
    phantom_page.click("[aria-label='Hide spleen']")

    assert count_colored_pixels(phantom_page) == 0


@pytest.mark.parametrize(("kind", "legend_text"), [("uncertainty", "Uncertain"), ("saliency", "Strong influence")])
def test_heatmap_has_loading_sign_then_legend(question_page, kind, legend_text):
    held_routes = []
    question_page.page.route("**/review/api/heatmap?*", lambda route: held_routes.append(route))
    question_page.page.select_option("#layer", kind)
    expect(question_page.page.locator("#legend")).to_contain_text(f"Computing the {kind} map")
    colored_count = count_colored_pixels(question_page)

    held_routes[0].continue_()

    expect(question_page.page.locator("#legend")).to_contain_text(legend_text)
    assert count_colored_pixels(question_page) > colored_count
    box_layer = read_canvas(question_page, "#main-view canvas:not(.slice)")
    assert (box_layer == [240, 228, 66]).all(axis=2).any()
