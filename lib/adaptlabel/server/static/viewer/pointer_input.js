// Mouse, pen and touch input on a view.

const LEFT_BUTTON = 0;
const MIDDLE_BUTTON = 1;
const WINDOW_DRAG_PIXELS = 300;
const ZOOM_WHEEL_PIXELS = 400;
// A mouse wheel's notch exceeds this. A touchpad's small steps add up to it.
const SCROLL_WHEEL_PIXELS = 40;

// A gesture is {move(point, event), end()}, where `point` is (column, row) in the view's plane.

function startPan(viewport, startPoint) {
  return { move: (point) => viewport.pan(startPoint, point) };
}

function startWindowAdjustment(viewer, startEvent) {
  let previousEvent = startEvent;
  return {
    move(point, event) {
      const levelFraction = (event.clientY - previousEvent.clientY) / WINDOW_DRAG_PIXELS;
      const widthFactor = Math.exp((event.clientX - previousEvent.clientX) / WINDOW_DRAG_PIXELS);
      viewer.adjustWindow(levelFraction, widthFactor);
      previousEvent = event;
    },
  };
}

export function startCrosshairDrag(viewer, viewport, startPoint) {
  const { plane } = viewport;
  const move = (point) => viewer.moveCrosshair(plane.toVoxel(point, viewer.crosshair[plane.normalAxis]), viewport);
  move(startPoint);
  return { move };
}

function startGesture(app, viewport, event) {
  const { viewer, tools } = app;
  const point = viewport.getEventPoint(event);
  if (event.button === MIDDLE_BUTTON || event.shiftKey) return startPan(viewport, point);
  if (event.button !== LEFT_BUTTON) return startWindowAdjustment(viewer, event);
  if (viewport !== viewer.mainViewport || event.altKey) return startCrosshairDrag(viewer, viewport, point);
  return tools.startGesture(point);
}

/** Connect the pointer events of `viewport` to the viewer and the active tool of `app`. */
export function bindPointerInput(app, viewport) {
  const { element } = viewport;
  const { viewer, tools } = app;
  let gesture = null;
  let wheelDistance = 0;

  function listen(type, handleEvent) {
    const handleIfOpen = (event) => {
      if (!app.session || event.target.closest("button")) return;
      handleEvent(event);
      app.requestRender();
    };
    element.addEventListener(type, handleIfOpen, { passive: false });
  }

  function endGesture() {
    gesture?.end?.();
    gesture = null;
  }

  listen("pointerdown", (event) => {
    if (app.isBusy || gesture) return;
    element.setPointerCapture(event.pointerId);
    gesture = startGesture(app, viewport, event);
  });
  listen("pointermove", (event) => {
    const point = viewport.getEventPoint(event);
    if (viewport === viewer.mainViewport) tools.hoverPoint = point;
    gesture?.move(point, event);
  });
  listen("pointerup", endGesture);
  listen("pointercancel", endGesture);
  listen("pointerleave", () => (tools.hoverPoint = null));
  listen("contextmenu", (event) => event.preventDefault());
  listen("dblclick", () => viewport !== viewer.mainViewport && viewer.setMainPlane(viewport.plane));
  listen("wheel", (event) => {
    event.preventDefault();
    if (gesture) return;
    if (event.ctrlKey || event.metaKey) {
      viewport.zoom(Math.exp(-event.deltaY / ZOOM_WHEEL_PIXELS), viewport.getEventPoint(event));
      return;
    }
    wheelDistance += event.deltaY;
    if (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL && Math.abs(wheelDistance) < SCROLL_WHEEL_PIXELS) return;
    viewer.scroll(viewport.plane, -Math.sign(wheelDistance));
    wheelDistance = 0;
  });
}
