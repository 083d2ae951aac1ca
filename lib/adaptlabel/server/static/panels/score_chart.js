// A line chart of the running score: how well masks matched the answers before those were learned.

const WIDTH = 640;
const HEIGHT = 170;
const PLOT = { left: 34, right: 520, top: 10, bottom: 146 };
const SERIES_NAMES = { served: "Adapted", source: "Source" };
const MIN_LABEL_DISTANCE = 14;

function createSvgElement(tagName, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function computeY(score) {
  return PLOT.bottom - (score / 100) * (PLOT.bottom - PLOT.top);
}

/** Return an SVG chart of `scores`, a list of {served, source} in percent, the oldest first. */
export function createScoreChart(scores) {
  const last = scores.at(-1);
  const description = `Running score: adapted model ${last.served.toFixed(0)}%, source model ${last.source.toFixed(0)}%`;
  const chart = createSvgElement("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": description });
  for (const score of [0, 50, 100]) {
    const y = computeY(score);
    chart.append(
      createSvgElement("path", { class: "grid", d: `M${PLOT.left} ${y} H${PLOT.right}` }),
      createSvgElement("text", { x: PLOT.left - 6, y: y + 4, "text-anchor": "end" }, score),
    );
  }
  const axisLabel = { x: (PLOT.left + PLOT.right) / 2, y: HEIGHT - 6, "text-anchor": "middle" };
  chart.append(createSvgElement("text", axisLabel, "Cases, in the order in which they were learned"));
  const stepWidth = (PLOT.right - PLOT.left) / Math.max(1, scores.length - 1);
  const labelShift = Math.max(0, MIN_LABEL_DISTANCE - Math.abs(computeY(last.served) - computeY(last.source))) / 2;
  const upperKey = last.served >= last.source ? "served" : "source";
  for (const [key, name] of Object.entries(SERIES_NAMES)) {
    const points = scores.map((score, index) => [
      PLOT.right - (scores.length - 1 - index) * stepWidth,
      computeY(score[key]),
    ]);
    const labelY = computeY(last[key]) + 4 + (key === upperKey ? -labelShift : labelShift);
    chart.append(
      createSvgElement("polyline", { class: key, points: points.join(" ") }),
      createSvgElement("circle", { class: key, cx: PLOT.right, cy: computeY(last[key]), r: 3 }),
      createSvgElement("text", { class: key, x: PLOT.right + 10, y: labelY }, `${name} ${last[key].toFixed(0)}%`),
    );
  }
  return chart;
}
