// DOM helpers, number formats and the theme. Text is only ever inserted as text nodes, never as HTML.

const $ = (id) => document.getElementById(id);

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Set the text of `element`. Unchanged text is not written, which avoids a layout. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const INTEGER_FORMAT = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const formatInteger = (number) => INTEGER_FORMAT.format(number);
const formatFraction = (fraction) => (Number.isFinite(fraction) ? `${(100 * fraction).toFixed(1)}%` : "–");
const formatRounded = (number) => String(Number(number.toPrecision(3)));
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalise = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const formatTime = (unixTime) => TIME_FORMAT.format(1000 * unixTime);
const decodeBase64 = (text) => Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (c) => c.charCodeAt(0));

function formatBytes(byteCount) {
  const power = Math.min(Math.floor(Math.log10(Math.max(byteCount, 1)) / 3), 5);
  return `${formatRounded(byteCount / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
}

function formatDuration(seconds) {
  if (seconds < 100) return `${Math.round(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  if (seconds < 3e5) return `${(seconds / 3600).toFixed(seconds < 36000 ? 1 : 0)} h`;
  return `${formatInteger(seconds / 86400)} d`;
}

// The second parameter, `optics` elsewhere, is the detector distance in pixels and the wavelength in Å.
const radiusToResolution = (radius, [distance, wavelength]) =>
  wavelength / (2 * Math.sin(Math.atan(radius / distance) / 2));
const resolutionToRadius = (resolution, [distance, wavelength]) =>
  distance * Math.tan(2 * Math.asin(wavelength / (2 * resolution)));

/** Return [resolution in Å, radius] for round resolutions within `maxRadius`, `minSpacing` pixels apart. */
function selectRings(optics, maxRadius, minSpacing) {
  const rings = [];
  for (const resolution of [3, 2, 5, 10, 1.5, 4, 2.5, 1, 20, 7, 1.2, 1.8, 3.5, 0.8, 50]) {
    const radius = resolutionToRadius(resolution, optics);
    const hasSpace = rings.every(([, otherRadius]) => Math.abs(otherRadius - radius) >= minSpacing);
    if (radius >= minSpacing / 2 && radius <= maxRadius && hasSpace) rings.push([resolution, radius]);
  }
  return rings.sort((a, b) => a[1] - b[1]);
}

const theme = {
  listeners: [],
  colours: {},
  get isDark() {
    return document.documentElement.dataset.theme === "dark";
  },
  setDark(isDark) {
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
    const style = getComputedStyle(document.documentElement);
    for (const name of ["page", "card", "text", "muted", "line", "hit", "maybe", "miss", "accent", "bad"]) {
      this.colours[name] = style.getPropertyValue(`--${name}`).trim();
    }
    for (const listener of this.listeners) listener();
  },
};
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => theme.setDark(prefersDark.matches));
$("theme").onclick = () => theme.setDark(!theme.isDark);
theme.setDark(prefersDark.matches);

/** A titled container for a plot or table. It is hidden until `setVisible` shows it. */
class Card {
  constructor(parent, id, title, className = "") {
    this.subtitle = createElement("small");
    this.plot = createElement("div", { className: "plot" });
    const heading = createElement("h2", {}, title, this.subtitle);
    this.container = createElement("div", { id, className: `card ${className}`, hidden: true }, heading, this.plot);
    parent.append(this.container);
  }

  /** Show the card with `subtitle` if `isVisible` is truthy, or else hide it. Return whether it is shown. */
  setVisible(isVisible, subtitle = "") {
    this.container.hidden = !isVisible;
    setText(this.subtitle, subtitle);
    return Boolean(isVisible);
  }

  /** Replace the card's content with a table. `columns` and each of `rows` are arrays of strings. */
  drawTable(columns, rows) {
    const createRow = (tag, cells) =>
      createElement("tr", {}, ...cells.map((cell) => createElement(tag, { title: cell }, cell)));
    this.tableContainer ??= this.plot.appendChild(createElement("div"));
    this.plot.classList.add("scroll");
    const head = createElement("thead", {}, createRow("th", columns));
    const body = createElement("tbody", {}, ...rows.map((row) => createRow("td", row)));
    this.tableContainer.replaceChildren(createElement("table", {}, head, body));
  }
}

/** A canvas that fills `plot`. It calls `paint(context, width, height)`, in CSS pixels, on each redraw. */
class Surface {
  constructor(plot, paint) {
    this.canvas = plot.appendChild(createElement("canvas"));
    this.paint = paint;
    new ResizeObserver(() => this.draw()).observe(plot);
    theme.listeners.push(() => this.draw());
  }

  draw() {
    const { canvas } = this;
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width || !height) return;
    const [columns, rows] = [width, height].map((side) => Math.round(side * devicePixelRatio));
    if (canvas.width !== columns || canvas.height !== rows) [canvas.width, canvas.height] = [columns, rows];
    const context = canvas.getContext("2d", { alpha: false });
    context.save();
    context.fillStyle = theme.colours.card;
    context.fillRect(0, 0, columns, rows);
    context.scale(canvas.width / width, canvas.height / height);
    context.font = "13px system-ui, sans-serif";
    this.paint(context, width, height);
    context.restore();
  }
}
