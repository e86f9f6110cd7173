// Line, step and bar charts, drawn by uPlot in the theme's colours.

const COMPACT_FORMAT = new Intl.NumberFormat("en-US", { notation: "compact" });
const formatCompact = (number) => (Math.abs(number) < 1e4 ? formatRounded(number) : COMPACT_FORMAT.format(number));

const LOG_TICKS = [0, ...Array.from({ length: 10 }, (_, power) => 10 ** power)];
const INTEGER_INCREMENTS = Array.from({ length: 36 }, (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3));

class Chart extends Card {
  /**
   * Draw `data`, which is the x values followed by one array for each { label, colour, bars, steps } of `series`.
   * `axes` may hold `label`, `format`, `splits`, `space`, `isTime` and `isInteger` for the x axis,
   * and `maxY` or `isLogarithmic` for the y axis. `formatY` formats a y value.
   */
  draw(series, data, axes = {}, formatY = formatCompact) {
    const layoutKey = JSON.stringify([series.map(({ label }) => label), axes.label]);
    this.axes = axes;
    if (this.chart && layoutKey === this.layoutKey) return this.chart.setData(data);
    if (!this.chart) {
      new ResizeObserver(() => this.resize()).observe(this.plot);
      theme.listeners.push(() => this.chart.redraw(false));
    }
    this.chart?.destroy();
    this.layoutKey = layoutKey;
    this.chart = new uPlot(this.buildOptions(series, formatY), data, this.plot);
    this.resize();
  }

  resize() {
    const { clientWidth: width, clientHeight: height } = this.plot;
    const legendHeight = this.plot.querySelector(".u-legend")?.offsetHeight ?? 0;
    if (width) this.chart.setSize({ width, height: height - legendHeight });
  }

  buildOptions(series, formatY) {
    const { axes } = this;
    const axisStyle = {
      font: "13px system-ui, sans-serif",
      stroke: () => theme.colours.muted,
      grid: { stroke: () => theme.colours.line, width: 1 },
      ticks: { show: false },
      gap: 2,
    };
    const formatX = (value) => (axes.isTime ? formatTime(value) : (this.axes.format ?? formatCompact)(value));
    const hasBars = series.some(({ bars }) => bars);
    return {
      width: this.plot.clientWidth || 300,
      height: 150,
      padding: [10, 18, 0, 0],
      legend: { show: axes.label !== undefined },
      cursor: { y: false, drag: { x: false }, points: { show: !hasBars } },
      scales: {
        x: { time: Boolean(axes.isTime), range: (_, min, max) => this.padRange(min, max, hasBars) },
        y: {
          range: (_, min, max) => [Math.min(min ?? 0, 0), axes.maxY ?? (max > 0 ? 1.05 * max : 1)],
          ...(axes.isLogarithmic && { distr: 4, asinh: 1 }),
        },
      },
      axes: [
        {
          ...axisStyle,
          size: 24,
          space: axes.isTime ? 100 : (axes.space ?? 60),
          values: (_, splits) => splits.map(formatX),
          ...(axes.splits && { splits: (chart, _, min, max) => this.axes.splits(min, max, chart.width) }),
          ...(axes.isInteger && { incrs: INTEGER_INCREMENTS }),
        },
        {
          ...axisStyle,
          size: 50,
          space: 28,
          filter: (_, splits) => splits,
          values: (_, splits) => splits.map(formatY),
          ...(axes.isLogarithmic && { splits: (_, __, ___, max) => LOG_TICKS.filter((tick) => tick <= max) }),
        },
      ],
      series: [
        { label: axes.label, value: (_, value) => (value === null ? "" : formatX(value)) },
        ...series.map((entry) => this.buildSeriesOptions(entry, formatY)),
      ],
    };
  }

  padRange(min, max, hasBars) {
    const margin = hasBars || min === max ? 0.6 : 0;
    return [min - margin, max + margin];
  }

  buildSeriesOptions({ label, colour, bars, steps }, formatY) {
    const isFilled = bars || steps;
    return {
      label,
      stroke: () => theme.colours[colour],
      fill: isFilled ? () => theme.colours[colour] + (bars ? "" : "40") : undefined,
      width: bars ? 0 : isFilled ? 1.5 : 2.5,
      paths: bars ? uPlot.paths.bars({ size: [0.8, 60] }) : steps ? uPlot.paths.stepped({ align: 1 }) : undefined,
      points: isFilled ? { show: false } : { size: 5, fill: () => theme.colours[colour] },
      value: (_, value) => (value === null ? "" : formatY(value)),
    };
  }
}
