// An image of the detector with zoom, contrast, and overlays for peaks, predicted spots, resolution rings and the mask.

const MAX_SCALE = 40; // screen pixels per detector pixel
const DETAIL_DEBOUNCE_MS = 120;
const LATTICE_COLOURS = ["#e8871e", "#2f9bdb", "#b55ce0", "#c9a800", "#e0569b"];

class Viewer {
  /**
   * Draw in `plot`, and append the controls to `container`. `overlays` maps the name of each switchable overlay to its
   * initial state. Unless `capturesWheel`, the wheel zooms only with Ctrl, and otherwise scrolls the page.
   */
  constructor(container, plot, overlays, capturesWheel = false) {
    plot.classList.add("image");
    this.surface = new Surface(plot, (...args) => this.paint(...args));
    this.overlays = { ...overlays };
    this.contrast = 0;
    this.readout = createElement("output");
    container.append(createElement("div", { className: "controls" }, ...this.createControls(), this.readout));
    this.addListeners(this.surface.canvas, capturesWheel);
  }

  /**
   * Show `image`, or nothing if it is null, with `marks` as [x, y, isSaturated] for each peak, and `predictions`
   * as [x, y, lattice index] for each predicted spot.
   * `fetchDetail(window)`, if given, returns an image of that window at a higher resolution.
   */
  async showImage(image, { marks: peaks = [], predictions = [] } = {}, fetchDetail = null) {
    const request = (this.latestRequest = {});
    const detail = image && (await this.loadDetail(image, fetchDetail));
    if (request !== this.latestRequest) return;
    Object.assign(this, { image, peaks, predictions, fetchDetail, detail });
    if (predictions.length) this.predictionLabel?.removeAttribute("hidden");
    this.surface.draw();
  }

  createControls() {
    const checkboxes = Object.keys(this.overlays).map((name) => {
      const input = createElement("input", { type: "checkbox", checked: this.overlays[name] });
      input.onchange = () => {
        this.overlays[name] = input.checked;
        this.surface.draw();
      };
      const label = createElement("label", { hidden: name === "Predicted" }, input, name);
      if (label.hidden) this.predictionLabel = label; // shown once a frame has a lattice
      return label;
    });
    const slider = createElement("input", { type: "range", min: -6, max: 3, step: 0.1, value: 0 });
    slider.oninput = () => {
      this.contrast = slider.valueAsNumber;
      this.surface.draw();
    };
    const createButton = (text, title, onclick) => createElement("button", { title, ariaLabel: title, onclick }, text);
    const zoomButtons = createElement(
      "span",
      { className: "choice" },
      createButton("−", "Zoom out", () => this.zoomBy(0.5)),
      createButton("Fit", "Show the whole detector", () => this.setView(null)),
      createButton("+", "Zoom in", () => this.zoomBy(2)),
    );
    return [zoomButtons, createElement("label", {}, "Contrast", slider), ...checkboxes];
  }

  addListeners(canvas, capturesWheel) {
    canvas.onwheel = (event) => {
      if (!capturesWheel && !event.ctrlKey) return;
      event.preventDefault();
      this.zoomBy(event.deltaY < 0 ? 1.3 : 1 / 1.3, event);
    };
    canvas.ondblclick = (event) => this.zoomBy(4, event);
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.dragOrigin = this.image && this.getPosition(event);
    };
    canvas.onpointerup = canvas.onpointercancel = () => (this.dragOrigin = null);
    canvas.onpointerleave = () => setText(this.readout, "");
    canvas.onpointermove = (event) => {
      if (!this.image) return;
      const [x, y] = this.getPosition(event);
      const { optics } = this.image;
      const radius = Math.hypot(x, y);
      setText(this.readout, optics ? `${formatRounded(radiusToResolution(radius, optics))} Å` : `${formatInteger(radius)} px`);
      const { dragOrigin, zoomedView: view } = this;
      if (dragOrigin && view) this.setView({ ...view, x: view.x + dragOrigin[0] - x, y: view.y + dragOrigin[1] - y });
    };
  }

  /** Return { x, y, scale }: the detector position at the canvas centre, and screen pixels per detector pixel. */
  getView() {
    return this.zoomedView ?? this.getFittedView();
  }

  /** Return the view that shows the whole detector. */
  getFittedView() {
    const [left, top, right, bottom] = this.image.extent;
    const { clientWidth: width, clientHeight: height } = this.surface.canvas;
    const scale = Math.min(width / (right - left), height / (bottom - top));
    return { x: (left + right) / 2, y: (top + bottom) / 2, scale };
  }

  /** Return the detector position [x, y] under a pointer event. */
  getPosition({ offsetX, offsetY }) {
    const { x, y, scale } = this.getView();
    const { clientWidth: width, clientHeight: height } = this.surface.canvas;
    return [x + (offsetX - width / 2) / scale, y + (offsetY - height / 2) / scale];
  }

  /** Zoom by `factor` about the position of `pointerEvent`, or without one about the centre. */
  zoomBy(factor, pointerEvent) {
    if (!this.image) return;
    const view = this.getView();
    const scale = Math.min(view.scale * factor, MAX_SCALE);
    const [x, y] = pointerEvent ? this.getPosition(pointerEvent) : [view.x, view.y];
    const ratio = view.scale / scale;
    const zoomedView = { x: x + (view.x - x) * ratio, y: y + (view.y - y) * ratio, scale };
    this.setView(scale > 1.01 * this.getFittedView().scale ? zoomedView : null);
  }

  /** Show `zoomedView`, or the whole detector if it is null, and load its detail once the view stops changing. */
  setView(zoomedView) {
    this.zoomedView = zoomedView;
    if (!zoomedView) this.detail = null;
    this.surface.draw();
    clearTimeout(this.detailTimer);
    this.detailTimer = setTimeout(async () => {
      const { image } = this;
      const detail = image && (await this.loadDetail(image, this.fetchDetail));
      if (image !== this.image || zoomedView !== this.zoomedView) return;
      this.detail = detail;
      this.surface.draw();
    }, DETAIL_DEBOUNCE_MS);
  }

  /** Return an image of the zoomed view with smaller cells than `image`, or null if there is none. */
  async loadDetail(image, fetchDetail) {
    if (!fetchDetail || !this.zoomedView || image.step === 1) return null;
    const { x, y, scale } = this.zoomedView;
    const halfWidth = this.surface.canvas.clientWidth / 2 / scale;
    const halfHeight = this.surface.canvas.clientHeight / 2 / scale;
    const detail = await fetchDetail([x - halfWidth, y - halfHeight, x + halfWidth, y + halfHeight]);
    return detail?.step < image.step ? detail : null;
  }

  paint(context, width, height) {
    const { image, detail } = this;
    context.fillStyle = theme.colours.page;
    context.fillRect(0, 0, width, height);
    this.surface.canvas.dataset.step = (detail ?? image)?.step ?? "";
    if (!image) return;
    const { x, y, scale } = this.getView();
    const maxValue = image.black + (image.white - image.black) * 2 ** -this.contrast;
    const minValue = Math.min(image.black, detail?.black ?? Infinity);
    context.translate(width / 2 - x * scale, height / 2 - y * scale);
    context.save();
    context.scale(scale, scale);
    const layers = detail && this.dragOrigin ? [image, detail] : [detail ?? image];
    for (const layer of layers) {
      layer.draw(context, { minValue, maxValue, showMask: this.overlays.Mask }, layer.step * scale < 2);
    }
    context.restore();
    if (this.overlays.Rings) this.paintRings(context, scale, width);
    if (this.overlays.Predicted) this.paintPredictions(context, scale, width);
    if (this.overlays.Peaks) this.paintPeaks(context, scale, width);
  }

  paintRings(context, scale, width) {
    const { optics, centred: isCentred, extent } = this.image;
    context.strokeStyle = context.fillStyle = theme.colours.accent;
    if (isCentred) context.stroke(new Path2D("M-6 0H6M0 -6V6"));
    if (!optics) return;
    // Put the labels on the line to the farthest corner, which crosses every ring.
    const [left, top, right, bottom] = extent;
    const corner = [right > -0.9 * left ? right : left, -top > 0.9 * bottom ? top : bottom];
    const maxRadius = Math.hypot(...corner);
    context.textAlign = "center";
    context.textBaseline = "middle";
    for (const [resolution, radius] of selectRings(optics, 0.9 * maxRadius, Math.max(width / 12, 42) / scale)) {
      context.globalAlpha = 0.7;
      context.beginPath();
      context.arc(0, 0, radius * scale, 0, 2 * Math.PI);
      context.stroke();
      context.globalAlpha = 1;
      const [x, y] = corner.map((coordinate) => (coordinate / maxRadius) * radius * scale);
      const label = `${resolution} Å`;
      const halfWidth = context.measureText(label).width / 2 + 3;
      context.fillStyle = theme.colours.card;
      context.fillRect(x - halfWidth, y - 9, 2 * halfWidth, 18);
      context.fillStyle = theme.colours.accent;
      context.fillText(label, x, y + 1);
    }
  }

  paintPredictions(context, scale, width) {
    const halfSide = Math.max(Math.min(width / 240, 3), 3.5 * scale);
    context.lineWidth = 1;
    for (const [x, y, latticeIndex] of this.predictions) {
      context.strokeStyle = LATTICE_COLOURS[latticeIndex % LATTICE_COLOURS.length];
      context.strokeRect(x * scale - halfSide, y * scale - halfSide, 2 * halfSide, 2 * halfSide);
    }
  }

  paintPeaks(context, scale, width) {
    const radius = Math.max(Math.min(width / 90, 8), 5 * scale);
    context.lineWidth = 1.5;
    for (const isSaturated of [false, true]) {
      context.strokeStyle = isSaturated ? theme.colours.bad : theme.colours.hit;
      context.beginPath();
      for (const [x, y] of this.peaks.filter((peak) => peak[2] === isSaturated)) {
        context.moveTo(x * scale + radius, y * scale);
        context.arc(x * scale, y * scale, radius, 0, 2 * Math.PI);
      }
      context.stroke();
    }
  }
}

/** Return the spot and lattice counts, resolution and score of a frame's caption as one line. */
function describeFrame({ marks: peaks, predictions = [], resolution_a: resolution, score }) {
  const saturatedCount = peaks.filter((peak) => peak[2]).length;
  const spots = formatCount(peaks.length, "spot") + (saturatedCount ? ` (${saturatedCount} saturated)` : "");
  const latticeCount = new Set(predictions.map((prediction) => prediction[2])).size;
  const lattices = latticeCount && formatCount(latticeCount, "lattice");
  return [spots, lattices, resolution && `${formatRounded(resolution)} Å`, score !== null && `score ${formatRounded(score)}`]
    .filter(Boolean)
    .join(" · ");
}

const formatFrameName = ({ series, event }) => [series, event].filter(Boolean).join(" / ");
