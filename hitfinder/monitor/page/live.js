// Polls the daemon and updates the live page. Requests are sequential, so a slow client polls less often.

const STATUS_INTERVAL_MS = 700; // for the figures; images and plots use the interval that the user selects
const MIN_PLOT_INTERVAL_MS = 4000; // for the cumulative plots, which change slowly
const OFFSCREEN_INTERVAL_MS = 30000; // for elements outside the viewport
const STATUS_TIMEOUT_MS = 5000;
const REQUEST_TIMEOUT_MS = 30000;
const IDLE_WARNING_S = 5;
const MAX_CACHED_FRAMES = 60;
const EMPTY_CAPTIONS = { hit: "No hit yet", maybe: "No maybe yet", miss: "No vetoed frame yet" };

/** Return the decoded response of api/`path`, or undefined on any error or after `timeoutMs`. */
async function fetchJson(path, timeoutMs = REQUEST_TIMEOUT_MS) {
  try {
    const response = await fetch(`api/${path}`, { signal: AbortSignal.timeout(timeoutMs) });
    return response.ok ? await response.json() : undefined;
  } catch {
    return undefined;
  }
}

/** Call `callback` while the tab is visible, and again `intervalMs` after each call has finished. */
async function startPolling(intervalMs, callback) {
  try {
    if (!document.hidden) await callback();
  } finally {
    setTimeout(startPolling, intervalMs, intervalMs, callback);
  }
}

/** Shows the latest preview of the selected verdict, or an earlier one while paused. */
class PreviewBrowser {
  constructor() {
    const plot = $("frame").appendChild(createElement("div", { className: "plot" }));
    this.viewer = new Viewer($("frame"), plot, { Peaks: true, Predicted: true, Rings: true, Mask: false }, true);
    this.verdict = "hit";
    this.reset();
    for (const button of $("verdicts").children) button.onclick = () => this.selectVerdict(button);
    $("pause").onclick = () => this.setPaused(!this.pausedIds);
    $("back").onclick = () => this.stepBy(-1);
    $("forward").onclick = () => this.stepBy(1);
    $("normalised").onchange = () => this.refresh();
    onkeydown = ({ key, target, ctrlKey, altKey, metaKey }) => {
      if (target.type === "range" || ctrlKey || altKey || metaKey) return;
      $({ ArrowLeft: "back", ArrowRight: "forward", p: "pause" }[key])?.click();
    };
  }

  reset() {
    this.latestIds = { hit: [], maybe: [], miss: [] };
    this.cache = new Map(); // lets a paused client step through previews that the daemon has evicted
    this.pausedIds = this.drawnPath = null;
    this.offset = 0; // from the latest preview backwards
  }

  /** `latestIds` lists the daemon's preview ids by verdict, oldest first. */
  update(latestIds) {
    this.latestIds = latestIds;
    this.refresh();
  }

  selectVerdict(button) {
    for (const other of $("verdicts").children) other.ariaPressed = other === button;
    this.verdict = button.value;
    this.offset = 0;
    this.refresh();
  }

  setPaused(isPaused) {
    this.pausedIds = isPaused ? this.latestIds : null;
    // Pause on the displayed preview, which may be one older than the latest.
    const ids = this.latestIds[this.verdict];
    this.offset = isPaused && ids.includes(this.drawnId) ? ids.length - 1 - ids.indexOf(this.drawnId) : 0;
    this.refresh();
  }

  stepBy(delta) {
    if (!this.pausedIds) this.setPaused(true);
    this.offset = Math.max(Math.min(this.offset - delta, this.pausedIds[this.verdict].length - 1), 0);
    this.refresh();
  }

  async refresh() {
    const ids = (this.pausedIds ?? this.latestIds)[this.verdict];
    setText($("pause"), this.pausedIds ? "Resume" : "Pause");
    $("pause").ariaPressed = Boolean(this.pausedIds);
    $("back").disabled = this.offset >= ids.length - 1;
    $("forward").disabled = !this.offset;
    const id = ids.at(-1 - this.offset);
    const path = id ? `frame?number=${id}${$("normalised").checked ? "&normalised" : ""}` : this.verdict;
    if (this.isDrawing || path === this.drawnPath) return;
    this.isDrawing = true;
    let isDrawn;
    try {
      isDrawn = await this.drawPreview(id, path);
    } finally {
      this.isDrawing = false;
    }
    if (!isDrawn) return;
    [this.drawnPath, this.drawnId] = [path, id];
    this.refresh(); // the selection may have changed during the request
  }

  /** Fetch the preview `id` from `path` and draw it. Return false if the request failed. */
  async drawPreview(id, path) {
    const preview = id ? (this.cache.get(path) ?? (await fetchJson(path))) : null;
    if (preview === undefined) return false;
    if (!preview) {
      await this.viewer.showImage(null);
      setText($("caption"), id ? "This frame is no longer in memory" : EMPTY_CAPTIONS[this.verdict]);
      return true;
    }
    this.cache.set(path, preview);
    if (this.cache.size > MAX_CACHED_FRAMES) this.cache.delete(this.cache.keys().next().value);
    const fetchDetail = async (window) => {
      const detail = await fetchJson(`${path}&window=${window.map((edge) => edge.toFixed(1))}`);
      return detail && DisplayImage.decode(detail.image);
    };
    const { caption } = preview;
    await this.viewer.showImage(await DisplayImage.decode(preview.image), caption, fetchDetail);
    setText($("caption"), `${formatTime(caption.received)} · ${describeFrame(caption)} · ${formatFrameName(caption)}`);
    return true;
  }
}

function setFigure(id, text, note, isBad = false) {
  setText($(id), text);
  setText($(`${id}-note`), note);
  $(id).classList.toggle("long", text.length > 7);
  $(id).classList.toggle("bad", isBad);
}

/** Show `text` in the element `id`, or hide the element if there is none. */
function setMessage(id, text) {
  $(id).hidden = !text;
  setText($(id), text || "");
}

/** Show `veto`, an encoded VetoDisplay. A failed self-test also gets a banner. */
function showVeto({ label, css_class: className, note, description }) {
  $("veto").className = className;
  setFigure("veto", label, note, className === "bad");
  $("veto-figure").title = description;
  setMessage("veto-notice", className === "bad" && description);
}

/** Show the state and message of the audit: at the top if it failed, and otherwise below the plots. */
function showAudit(audit) {
  setMessage("warning", audit?.state === "failed" && audit.message);
  setMessage("audit", audit?.state !== "failed" && audit?.message);
}

function showFigures(status) {
  const { recent, verdicts, bytes_in: receivedBytes, bytes_stored: storedBytes, full_in_s: secondsLeft } = status;
  const classifiedCount = verdicts.hit + verdicts.maybe + verdicts.miss;
  const expectedText = status.expected ? ` of ${formatInteger(status.expected)}` : "";
  for (const verdict of ["hit", "maybe"]) {
    const overall = formatFraction(verdicts[verdict] / classifiedCount);
    setFigure(`${verdict}-rate`, formatFraction(recent[`${verdict}_share`]), `${overall} overall`);
  }
  const frameCount = formatInteger(sum(Object.values(verdicts)));
  setFigure("speed", formatInteger(recent.frames_per_s), `${frameCount}${expectedText} frames`);
  setFigure("hits", formatInteger(verdicts.hit), `${formatInteger(status.kept)} frames kept`);
  const reduction = storedBytes ? `${formatRounded(receivedBytes / storedBytes)}×` : "–";
  setFigure("reduction", reduction, `${formatBytes(receivedBytes)} → ${formatBytes(storedBytes)}`);
  const timeLeft = secondsLeft === null ? "–" : formatDuration(secondsLeft);
  setFigure("disk", timeLeft, `${formatBytes(status.free_bytes)} free`, secondsLeft !== null && secondsLeft < 1800);
}

function showFaults({ verdicts, lost, missing, restarts, faults }) {
  const { unclassified, corrupt } = verdicts;
  const entries = Object.entries({ ...faults, unclassified, corrupt, lost, missing, worker_restarts: restarts })
    .filter(([, count]) => count)
    .map(([kind, count]) => `${kind.replaceAll("_", " ")}: ${formatInteger(count)}`);
  $("faults").toggleAttribute("hidden", !entries.length);
  setText($("faults"), `Since the start · ${entries.join(" · ")}`);
}

/** `status` is undefined if the daemon did not respond. */
function showState(status) {
  let [text, className] = ["Running", "good"];
  if (!status) [text, className] = ["No connection; trying again", "bad"];
  else if (status.silent_s === null) [text, className] = [status.ready ? "Waiting for frames" : "Starting", ""];
  else if (status.silent_s > IDLE_WARNING_S) [text, className] = [`No frames for ${formatDuration(status.silent_s)}`, "bad"];
  setText($("state"), text);
  if ($("state").className !== className) $("state").className = className;
  document.body.classList.toggle("offline", !status);
}

const recentRateChart = new Chart($("rates"), "recent", "Hit rate", "wide");
const plots = new Plots($("rates"), $("plots"), true);
const indexingSection = new IndexingSection($("indexing"));
const previewBrowser = new PreviewBrowser();
let latestStatus;

/**
 * Return a function that is true when `elements` are due for a redraw: at the selected interval, but at least
 * `minIntervalMs`, while any of them is in the viewport or empty, and otherwise at OFFSCREEN_INTERVAL_MS.
 */
function createThrottle(minIntervalMs, ...elements) {
  const isInViewport = new Map();
  const recordEntry = (entry) => isInViewport.set(entry.target, entry.isIntersecting);
  const observer = new IntersectionObserver((entries) => entries.forEach(recordEntry), { rootMargin: "0px 0px -40px" });
  elements.forEach((element) => observer.observe(element));
  let lastDrawTime = -Infinity;
  return () => {
    const isEmpty = (element) => element.hidden || [...element.children].every((child) => child.hidden);
    const isVisible = elements.some((element) => isInViewport.get(element) || isEmpty(element));
    const intervalMs = isVisible ? Math.max(Number($("interval").value), minIntervalMs) : OFFSCREEN_INTERVAL_MS;
    if (performance.now() - lastDrawTime < intervalMs - STATUS_INTERVAL_MS / 2) return false;
    lastDrawTime = performance.now();
    return true;
  };
}

/** Return a function that passes the response of `path` to `draw`, if `isDue()` and the data may have changed. */
function createUpdater(path, isDue, draw) {
  let [drawnVersion, fetchCount] = [null, 0];
  return async () => {
    const version = `${latestStatus.run} ${latestStatus.changes}`;
    if (version !== drawnVersion) fetchCount = 0;
    // Fetch each version twice, because the first response may come from the server's cache.
    if (fetchCount > 1 || !isDue()) return;
    const data = await fetchJson(path);
    if (data === undefined) return;
    [drawnVersion, fetchCount] = [version, fetchCount + 1];
    await draw(data);
  };
}

const isPreviewDue = createThrottle(0, $("frame"), $("rates"));
const isIndexingDue = createThrottle(MIN_PLOT_INTERVAL_MS, document.body);
const updaters = [
  createUpdater("plots", createThrottle(MIN_PLOT_INTERVAL_MS, $("rates")), (data) => plots.drawRates(data)),
  createUpdater("plots", createThrottle(MIN_PLOT_INTERVAL_MS, $("plots")), (data) => plots.drawTotals(data)),
  ...Object.entries(plots.images).map(([name, { container }]) =>
    createUpdater(`image/${name}`, createThrottle(MIN_PLOT_INTERVAL_MS, container), (data) => plots.drawImage(name, data)),
  ),
];

startPolling(STATUS_INTERVAL_MS, async () => {
  const status = await fetchJson("status", STATUS_TIMEOUT_MS);
  showState(status);
  if (!status) {
    for (const id of ["hit-rate", "maybe-rate", "speed"]) setText($(id), "–");
    return;
  }
  if (status.run !== latestStatus?.run) previewBrowser.reset();
  latestStatus = status;
  setText($("directory"), status.directory);
  showFigures(status);
  showVeto(status.veto);
  setMessage("setup-warnings", status.warnings.map(capitalise).join("\n"));
  showFaults(status);
  if (!isPreviewDue()) return;
  recentRateChart.setVisible(true, "the last five minutes");
  drawTimeline(recentRateChart, status.timeline, true, 4);
  previewBrowser.update(status.previews);
});

startPolling(STATUS_INTERVAL_MS, async () => {
  if (!latestStatus) return;
  for (const update of updaters) await update();
  if (!isIndexingDue()) return;
  const audit = await fetchJson("audit");
  if (audit !== undefined) showAudit(audit);
  const indexing = await fetchJson("indexing");
  if (indexing !== undefined) indexingSection.draw(indexing);
});
