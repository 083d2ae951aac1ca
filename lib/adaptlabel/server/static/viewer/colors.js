// Colors as [red, green, blue], and lookup tables of packed RGBA pixels.

// The legend in styles/viewer.css repeats these two lists.
const HEATMAP_STOPS = [
  [40, 11, 84],
  [159, 42, 99],
  [245, 125, 21],
  [252, 255, 164],
];
const CHANGE_COLORS = [
  [60, 160, 255],
  [255, 110, 30],
  [255, 255, 255],
];

export const QUESTION_COLOR = "#f0e442";

function packPixel([red, green, blue], alpha) {
  return (alpha << 24) | (blue << 16) | (green << 8) | red;
}

/** Return the gray pixel of each 16-bit code, for a display window of `level` and `width` in intensity units. */
export function createGrayTable({ offset, scale }, { level, width }) {
  const table = new Uint32Array(65536);
  for (let code = 0; code < table.length; code++) {
    const fraction = (offset + scale * code - level) / width + 0.5;
    const gray = Math.round(255 * Math.max(0, Math.min(1, fraction)));
    table[code] = 0xff000000 | (gray * 0x010101);
  }
  return table;
}

/** Return the pixel of each label value. Background and hidden classes are transparent. */
export function createClassColorTable(classes) {
  const table = new Uint32Array(256);
  for (const { value, color, isHidden } of classes.foreground) {
    if (!isHidden) table[value] = packPixel(color, 255);
  }
  return table;
}

export const HEATMAP_TABLE = Uint32Array.from({ length: 256 }, (_, level) => {
  const position = (level / 256) * (HEATMAP_STOPS.length - 1);
  const [lowerStop, upperStop] = HEATMAP_STOPS.slice(Math.floor(position));
  const color = lowerStop.map((value, channel) => value + (upperStop[channel] - value) * (position % 1));
  return packPixel(color, Math.min(170, 2 * level));
});

/** The pixel of each ChangeKind. */
export const CHANGE_TABLE = Uint32Array.from([0, ...CHANGE_COLORS.map((color) => packPixel(color, 170))]);
