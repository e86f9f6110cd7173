// The plots that the live page and the report share. A row of counts is [hits, maybes, misses].

const HIT = { label: "hit", colour: "hit" };
const MAYBE = { label: "maybe", colour: "maybe" };
const MISS = { label: "miss", colour: "miss" };
const IMAGE_CARDS = {
  powder: { title: "Virtual powder", formatSubtitle: (peakCount) => formatCount(peakCount, "peak") },
  hit: { title: "Mean of hits", formatSubtitle: (frameCount) => `a sample of ${formatInteger(frameCount)}` },
  miss: { title: "Mean of misses", formatSubtitle: (frameCount) => `a sample of ${formatInteger(frameCount)}` },
};
const MIN_RATE_FRAMES = 40; // a rate from fewer frames is mostly noise

const formatPercentage = (percentage) => `${formatRounded(percentage)}%`;
const getPercentages = (rows, verdictCode) => rows.map((row) => (sum(row) ? (100 * row[verdictCode]) / sum(row) : null));
const sumRows = (rows) => [0, 1, 2].map((verdictCode) => sum(rows.map((row) => row[verdictCode])));

/** Draw hit and maybe rates. Each point includes up to `maxLookback` earlier buckets, to reach MIN_RATE_FRAMES. */
function drawTimeline(chart, { start, width, counts }, isLive, maxLookback) {
  const smoothed = counts.map((row, i) => {
    let total = row;
    for (let lag = 1; lag <= Math.min(maxLookback, i) && sum(total) && sum(total) < MIN_RATE_FRAMES; lag++) {
      total = sumRows([total, counts[i - lag]]);
    }
    // Omit the first few frames, whose rate of 0% or 100% would set the scale.
    return i < maxLookback && sum(total) < MIN_RATE_FRAMES / 4 && counts.length > maxLookback ? [0, 0, 0] : total;
  });
  const positions = counts.map((_, i) => start + i * width);
  const axes = isLive ? { label: "time", isTime: true } : { label: "frame", isInteger: true, format: formatInteger };
  chart.draw([HIT, MAYBE], [positions, getPercentages(smoothed, 0), getPercentages(smoothed, 1)], axes, formatPercentage);
}

/** Draw a table of rates by label, with the hit rate's standard error. `name` heads the label column. */
function drawRateTable(card, name, { rows, rest: overflow }) {
  const allRows = sum(overflow) ? [...rows, ["the rest", ...overflow]] : rows;
  const formatRow = ([label, ...row]) => {
    const [frameCount, hitRate] = [sum(row), row[0] / sum(row)];
    const error = 100 * Math.sqrt((hitRate * (1 - hitRate)) / frameCount);
    const hitText = `${formatFraction(hitRate)} ±${error.toFixed(1)}`;
    return [label, formatInteger(frameCount), hitText, formatFraction(row[1] / frameCount)];
  };
  card.drawTable([name, "frames", "hit", "maybe"], allRows.map(formatRow));
}

/** Draw `counts` as steps, from the first non-empty bin to the last. `axes.transform` maps an edge to x. */
function drawHistogram(chart, { edges, counts }, series, axes) {
  const hasCounts = edges.map((_, bin) => series.some((_, verdictCode) => counts[verdictCode][bin]));
  const [start, end] = [hasCounts.indexOf(true), hasCounts.lastIndexOf(true) + 1];
  if (!chart.setVisible(end, axes.subtitle)) return;
  const rows = series.map((_, verdictCode) => [...counts[verdictCode].slice(start, end), counts[verdictCode][end - 1]]);
  const stepSeries = series.map((entry) => ({ ...entry, steps: true }));
  chart.draw(stepSeries, [edges.slice(start, end + 1).map(axes.transform), ...rows], axes);
}

/** Return a `splits` function that picks, in order of priority, the transformed `values` whose labels fit. */
const createTickSelector = (values, transform) => (min, max, width) => {
  const ticks = [];
  for (const tick of values.map(transform).filter((tick) => tick >= min && tick <= max)) {
    if (ticks.every((other) => (Math.abs(other - tick) / (max - min)) * width > 48)) ticks.push(tick);
  }
  return ticks.sort((a, b) => a - b);
};

const SPOT_AXES = {
  label: "spots",
  subtitle: "frames by their number of spots",
  isLogarithmic: true,
  transform: Math.log1p,
  format: (x) => formatInteger(Math.expm1(x)),
  splits: createTickSelector([0, 10, 100, 1000, 3, 30, 300, 1, 5, 20, 50, 200, 500], Math.log1p),
};
const RESOLUTION_AXES = {
  label: "resolution",
  subtitle: "frames by how far they diffract",
  transform: Math.log,
  format: (x) => `${formatRounded(Math.exp(x))} Å`,
  splits: createTickSelector([2, 3, 5, 10, 1, 1.5, 20, 4, 2.5, 7, 1.2, 1.8, 2.2, 3.5, 50], Math.log),
};

class Plots {
  /** With `hasRecentChart`, the whole-run timeline is hidden while it would duplicate the chart of the last minutes. */
  constructor(rateSection, plotSection, hasRecentChart = false) {
    this.hasRecentChart = hasRecentChart;
    this.timeline = new Chart(rateSection, "timeline", "Hit rate", "wide");
    this.groups = new Card(rateSection, "groups", "By group");
    this.pulses = new Chart(rateSection, "pulses", "By pulse in the train");
    this.images = {};
    for (const [name, { title }] of Object.entries(IMAGE_CARDS)) {
      const card = new Card(plotSection, `image-${name}`, title);
      this.images[name] = Object.assign(card, { viewer: new Viewer(card.container, card.plot, { Rings: true }) });
    }
    this.scan = new HeatMap(plotSection, "scan", "Hits on the target");
    this.peakogram = new HeatMap(plotSection, "peakogram", "Peakogram");
    this.profile = new Chart(plotSection, "profile", "Radial profile");
    this.spots = new Chart(plotSection, "spots", "Spots");
    this.resolution = new Chart(plotSection, "resolution", "Resolution");
    this.series = new Card(plotSection, "series", "By series");
  }

  /** Draw the rate section from the result of RunPlots.build_plot_data. */
  drawRates({ timeline, live: isLive, groups, pulses }) {
    const isDuplicate = this.hasRecentChart && isLive && timeline.width === 1;
    if (this.timeline.setVisible(timeline.counts.length && !isDuplicate, "the whole run")) {
      drawTimeline(this.timeline, timeline, isLive, isLive ? 4 : MIN_RATE_FRAMES);
    }
    if (this.groups.setVisible(groups.rows.length)) drawRateTable(this.groups, groups.field || "group", groups);
    if (this.pulses.setVisible(pulses.rows.length)) this.drawPulses(pulses.rows);
  }

  /** Draw the plot section, except its images, from the result of RunPlots.build_plot_data. */
  drawTotals({ series, sums, scan, spots, resolution }) {
    if (this.series.setVisible(series.rows.length > 1, "the latest first")) {
      drawRateTable(this.series, "series", { ...series, rows: [...series.rows].reverse() });
    }
    drawScanMap(this.scan, scan);
    drawHistogram(this.spots, spots, [HIT, MAYBE, MISS], SPOT_AXES);
    drawHistogram(this.resolution, resolution, [HIT, MAYBE], RESOLUTION_AXES);
    if (this.peakogram.setVisible(sums)) drawPeakogram(this.peakogram, sums.peakogram, sums.optics);
    const hasProfile = sums && (sums.profile.hit || sums.profile.miss);
    if (this.profile.setVisible(hasProfile, "the mean pixel")) this.drawProfile(sums);
  }

  /** Draw the image `name` from `data`, the result of RunPlots.build_image. */
  async drawImage(name, data) {
    const card = this.images[name];
    if (card.setVisible(data?.count, data ? IMAGE_CARDS[name].formatSubtitle(data.count) : "")) {
      await card.viewer.showImage(await DisplayImage.decode(data.image));
    }
  }

  drawPulses(labelledRows) {
    const sorted = labelledRows.map(([label, ...row]) => [Number(label), row]).sort((a, b) => a[0] - b[0]);
    const [pulses, rows] = [sorted.map(([pulse]) => pulse), sorted.map(([, row]) => row)];
    const axes = { label: "pulse", isInteger: true, format: formatInteger };
    this.pulses.draw([HIT, MAYBE], [pulses, getPercentages(rows, 0), getPercentages(rows, 1)], axes, formatPercentage);
  }

  drawProfile({ profile, optics }) {
    const series = [HIT, MISS].filter(({ label }) => profile[label]);
    const axes = optics
      ? {
          label: "resolution",
          format: (radius) => `${formatRounded(radiusToResolution(radius, optics))} Å`,
          splits: (_, max, width) => selectRings(optics, max, (60 * max) / width).map(([, radius]) => radius),
        }
      : { label: "radius", format: (radius) => `${formatInteger(radius)} px` };
    this.profile.draw(series, [profile.radius_px, ...series.map(({ label }) => profile[label])], axes);
  }
}
