// Heat maps: the peakogram, the hit rate by scan position, and crystal orientations.

const COLOUR_MAP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const MARGIN = { left: 56, top: 10, right: 64, bottom: 24 };

/** Return the [red, green, blue] of COLOUR_MAP at `fraction`, from 0 to 1. */
function interpolateColour(fraction) {
  const position = Math.min(fraction, 1) * (COLOUR_MAP.length - 1);
  const index = Math.min(Math.floor(position), COLOUR_MAP.length - 2);
  const [lower, upper] = COLOUR_MAP.slice(index);
  return lower.map((value, channel) => Math.round(value + (upper[channel] - value) * (position - index)));
}

class HeatMap extends Card {
  /**
   * Draw `map`, which has `columns`, `rows`, `getValue(row, column)` (0 to 1, or null for an empty cell; row 0 is at
   * the bottom), `xTicks` and `yTicks` as [fraction of the axis, label], and the two `colourBarLabels`.
   * It may have an `aspectRatio`, and a horizontal `line` as [fraction of the height, label].
   */
  draw(map) {
    this.map = map;
    this.cells = createElement("canvas", { width: map.columns, height: map.rows });
    const imageData = new ImageData(map.columns, map.rows);
    const pixels = new Uint32Array(imageData.data.buffer);
    const colours = Array.from({ length: 256 }, (_, level) => packRgba(interpolateColour(level / 255)));
    pixels.forEach((_, i) => {
      const value = map.getValue(map.rows - 1 - Math.floor(i / map.columns), i % map.columns);
      if (value !== null) pixels[i] = colours[Math.round(255 * value)];
    });
    this.cells.getContext("2d").putImageData(imageData, 0, 0);
    this.surface ??= new Surface(this.plot, (...args) => this.paint(...args));
    this.surface.draw();
  }

  paint(context, outerWidth, outerHeight) {
    const { xTicks, yTicks, colourBarLabels, aspectRatio, line } = this.map;
    let width = outerWidth - MARGIN.left - MARGIN.right;
    let height = outerHeight - MARGIN.top - MARGIN.bottom;
    if (aspectRatio) [width, height] = [Math.min(width, height * aspectRatio), Math.min(height, width / aspectRatio)];
    context.translate(MARGIN.left, MARGIN.top);
    context.fillStyle = theme.colours.page;
    context.fillRect(0, 0, width, height);
    context.imageSmoothingEnabled = this.cells.width > width || this.cells.height > height;
    context.drawImage(this.cells, 0, 0, width, height);

    const gradient = context.createLinearGradient(0, height, 0, 0);
    COLOUR_MAP.forEach((colour, i) => gradient.addColorStop(i / (COLOUR_MAP.length - 1), `rgb(${colour})`));
    context.fillStyle = gradient;
    context.fillRect(width + 8, 0, 10, height);
    context.fillStyle = theme.colours.muted;
    context.textBaseline = "middle";
    context.fillText(colourBarLabels[0], width + 22, height - 6);
    context.fillText(colourBarLabels[1], width + 22, 6);
    context.textAlign = "center";
    for (const [fraction, label] of xTicks) context.fillText(label, fraction * width, height + 13);
    context.textAlign = "right";
    for (const [fraction, label] of yTicks) context.fillText(label, -6, (1 - fraction) * height);
    if (line) {
      const y = (1 - line[0]) * height;
      context.fillStyle = theme.colours.bad;
      context.fillRect(0, y - 1, width, 2);
      context.fillText(line[1], width - 4, Math.max(y - 9, 0));
    }
  }
}

function drawPeakogram(heatMap, { counts, decades, reach_px: maxRadius, saturation, saturated: saturatedCount }, optics) {
  const peakCount = sum(counts.map(sum));
  if (!heatMap.setVisible(peakCount, `${formatFraction(saturatedCount / peakCount)} saturated`)) return;
  const [minDecade, maxDecade] = decades;
  const saturationDecade = Math.log10(saturation ?? 0);
  const rowsPerDecade = counts.length / (maxDecade - minDecade);
  const topDecade = Math.max(maxDecade, Math.min(saturationDecade + 0.5, maxDecade + 4));
  const rows = Math.ceil((topDecade - minDecade) * rowsPerDecade);
  const decadeToFraction = (decade) => ((decade - minDecade) * rowsPerDecade) / rows;
  const maxCount = Math.max(...counts.map((row) => Math.max(...row)));
  const digits = rows > 2 * rowsPerDecade ? [1] : [1, 2, 5];
  const tickValues = Array.from({ length: 13 }, (_, i) => digits.map((digit) => digit * 10 ** (i - 2))).flat();
  const isOnAxis = ([fraction]) => fraction >= 0 && fraction <= 1;
  const saturationLine = [decadeToFraction(saturationDecade), "saturation"];
  heatMap.draw({
    columns: counts[0].length,
    rows,
    getValue: (row, column) => (counts[row]?.[column] ? Math.log(counts[row][column]) / Math.log(maxCount + 1) : null),
    xTicks: optics
      ? selectRings(optics, maxRadius, maxRadius / 6).map(([resolution, radius]) => [radius / maxRadius, `${resolution} Å`])
      : [0, 0.5, 1].map((fraction) => [fraction, `${formatInteger(fraction * maxRadius)} px`]),
    yTicks: tickValues.map((value) => [decadeToFraction(Math.log10(value)), formatCompact(value)]).filter(isOnAxis),
    colourBarLabels: ["1", formatCompact(maxCount)],
    line: isOnAxis(saturationLine) && saturationLine,
  });
}

/** Draw `scan`, the result of ScanMap.build_plot_data. */
function drawScanMap(heatMap, scan) {
  if (!heatMap.setVisible(scan, "by scan position")) return;
  const codes = decodeBase64(scan.shares); // 0 if unvisited, else 1 + the percentage of hits
  const maxPercentage = Math.max(codes.reduce((a, b) => Math.max(a, b)) - 1, 1);
  const formatPosition = (position) => String(Number(position.toPrecision(5)));
  const getTicks = ([first, last, cellCount]) => [
    [0.5 / cellCount, formatPosition(first)],
    [1 - 0.5 / cellCount, formatPosition(last)],
  ];
  const getExtent = ([first, last, cellCount]) => (cellCount > 1 ? ((last - first) * cellCount) / (cellCount - 1) : NaN);
  const [columns, rows] = [scan.x[2], scan.y[2]];
  heatMap.draw({
    columns,
    rows,
    getValue: (row, column) => (codes[row * columns + column] ? (codes[row * columns + column] - 1) / maxPercentage : null),
    xTicks: getTicks(scan.x),
    yTicks: getTicks(scan.y),
    colourBarLabels: ["0%", `${maxPercentage}%`],
    aspectRatio: Math.min(Math.max(getExtent(scan.x) / getExtent(scan.y), 0.3), 4),
  });
}

/** Draw the beam's direction in the crystals' frame, relative to chance. Rows are equal steps of the polar cosine. */
function drawOrientations(heatMap, orientation) {
  const excess = orientation?.excess;
  if (!heatMap.setVisible(orientation, Number.isFinite(excess) ? `${excess.toFixed(2)}; 1 is random` : "")) return;
  const { counts, expected } = orientation;
  const ratios = counts.map((row, i) => row.map((count, j) => count / expected[i][j] || 0));
  const maxRatio = Math.max(...ratios.flat(), 3); // so that a uniform map does not look patchy
  heatMap.draw({
    columns: counts[0].length,
    rows: counts.length,
    getValue: (row, column) => ratios[row][column] / maxRatio,
    xTicks: [[0, "a"], [0.25, "90°"], [0.5, "180°"], [0.75, "270°"]],
    yTicks: [[0, "90°"], [0.5, "60°"], [Math.cos(Math.PI / 6), "30°"], [1, "c*"]],
    colourBarLabels: ["0", `${formatInteger(maxRatio)}×`],
  });
}
