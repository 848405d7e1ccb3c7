// Elements and numbers. Data reaches the document through `el` alone, as text nodes.

const byId = (id) => document.getElementById(id);

/** `el("p.a.b", {attribute: value, style: {...}, onclick}, ...children)`; attributes are optional. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null) node.append(child);
  }
  return node;
}

function table(headings, rows) {
  const cells = (row) => row.map((cell) => el("td", cell));
  return el("table",
    el("thead", el("tr", headings.map((heading) => el("th", { scope: "col" }, heading)))),
    el("tbody", rows.map((row) => el("tr", cells(row)))));
}

const paint = (index) => `var(--c${index % 8})`;
const swatch = (index) => el("span.swatch", { style: { background: paint(index) } });
const badge = (tone, text) => el(`span.badge.${tone}`, text);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const whole = (number) => number.toLocaleString("en-US");
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

/** A canvas takes no variables, so the browser resolves them here. */
function resolveColour(variable) {
  const probe = document.body.appendChild(el("i", { style: { color: variable } }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

function formatNumber(value, digits = 3) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) {
    return Number(value.toPrecision(digits)).toExponential().replace("+", "");
  }
  return size >= 10 ** digits ? whole(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

function scaled(value, digits, suffixes) {
  const power = clamp(Math.floor(Math.log10(Math.abs(value)) / 3) || 0, 0, suffixes.length - 1);
  return formatNumber(value / 1000 ** power, digits) + suffixes[power];
}

function formatSeconds(value, digits = 3) {
  const [size, unit] = value >= 7200 ? [3600, "h"] : value >= 600 ? [60, "min"]
    : value > 0 && value < 0.1 ? [1e-3, "ms"] : [1, "s"];
  return `${formatNumber(value / size, digits)} ${unit}`;
}

/** The formatter that suits a metric. */
function formatOf(name) {
  if (name.endsWith("_bytes")) {
    return (value, digits) => scaled(value, digits, [" B", " kB", " MB", " GB", " TB"]);
  }
  return name.startsWith("timing/") ? (x, digits) => `${formatNumber(x, digits)} s` : formatNumber;
}
