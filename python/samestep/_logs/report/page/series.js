// A metric's values by step, and the view of them that every chart shares.

const view = {
  runs: [],
  all: [0, 1], // The first and last step of any run.
  range: [0, 1], // The steps on show.
  smoothing: 0, // The width of the moving mean, as a share of the range.
  cursor: null, // The step under the pointer or the keyboard.
};

const shownRuns = () => view.runs.filter((run) => run.shown);
const smoothingReach = ([low, high] = view.range) => Math.floor(((high - low) * view.smoothing) / 2);
const announce = (type, detail) => document.dispatchEvent(new CustomEvent(type, { detail }));
const listen = (type, act) => document.addEventListener(type, (event) => act(event.detail));

function setRange(low, high) {
  const [first, last] = view.all;
  const span = clamp(Math.round(high - low), 1, last - first);
  const start = clamp(Math.round(low), first, last - span);
  view.range = [start, start + span];
  announce("view");
}

function setCursor(step) {
  view.cursor = step;
  announce("cursor");
}

/** The index of the first of the sorted numbers that is at least `value`. */
function bisect(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

function nearest(sorted, value) {
  const index = Math.min(bisect(sorted, value), sorted.length - 1);
  return index > 0 && value - sorted[index - 1] <= sorted[index] - value ? index - 1 : index;
}

class Series {
  constructor(steps, values) {
    this.steps = steps;
    this.values = values;
  }

  /** The values from step `low` to step `high`, both included. */
  between(low, high) {
    return this.values.subarray(bisect(this.steps, low), bisect(this.steps, high + 1));
  }

  /** Extremes and sums by column of pixels: drawing costs the same at any length, and no spike is lost. */
  columns([low, high], width, admits) {
    const { steps, values } = this;
    const columns = [];
    // One more point at each end lets the line run off the edges.
    const end = Math.min(bisect(steps, high + 1) + 1, steps.length);
    let column = null;
    for (let i = Math.max(bisect(steps, low) - 1, 0); i < end; i++) {
      const [step, value] = [steps[i], values[i]];
      const pixel = Math.floor(((step - low) / (high - low)) * width);
      if (column?.pixel !== pixel) {
        column = { pixel, step, min: Infinity, max: -Infinity, sum: 0, count: 0, broken: false };
        columns.push(column);
      }
      if (!Number.isFinite(value)) column.broken = true;
      else if (admits(value)) {
        column.min = Math.min(column.min, value);
        column.max = Math.max(column.max, value);
        column.sum += value;
        column.count++;
      }
    }
    return columns;
  }
}

// Gives each column the mean of those within `reach` steps. The window narrows at the ends, where a
// lopsided one would bend the trend.
function smooth(columns, reach) {
  for (const [index, column] of columns.entries()) {
    const room = Math.min(column.step - columns[0].step, columns.at(-1).step - column.step);
    const within = (other) => other && Math.abs(other.step - column.step) <= Math.min(reach, room + reach / 4);
    let [sum, number] = [0, 0];
    for (const way of [-1, 1]) {
      for (let i = index + Math.min(way, 0); within(columns[i]); i += way) {
        sum += columns[i].sum;
        number += columns[i].count;
      }
    }
    column.mean = column.count ? sum / number : NaN;
  }
}

async function unpack(base64, Type) {
  const bytes = Uint8Array.fromBase64?.(base64) ?? Uint8Array.from(atob(base64), (c) => c.charCodeAt(0));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Type(await new Response(stream).arrayBuffer());
}

async function loadRun(data, index, rolloutBlock) {
  const axes = await Promise.all(data.axes.map((axis) => unpack(axis, Float64Array)));
  const metrics = await Promise.all(data.metrics.map(async ([name, axis, values]) =>
    [name, new Series(axes[axis], await unpack(values, Float32Array))]));
  return {
    ...data, index, rolloutBlock, shown: true,
    metrics: new Map(metrics),
    recipe: new Map(data.recipe),
    first: Math.min(...axes.map((axis) => axis[0])),
    last: Math.max(...axes.map((axis) => axis.at(-1))),
  };
}
