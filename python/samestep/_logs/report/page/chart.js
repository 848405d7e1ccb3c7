// One metric's lines, on a canvas that is drawn only while it is on screen.

const MARGIN = { right: 8, top: 6, bottom: 20 };
const DASHES = [[], [5, 3], [1, 3]]; // For when the colours run out.

/** Round numbers from `low` to `high`, about `wanted` of them, at least `least` apart. */
function ticks(low, high, wanted, least = 0) {
  const rough = Math.max((high - low) / wanted, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((times) => times * unit * 1.25 >= rough);
  const first = Math.ceil(low / gap - 1e-9);
  return Array.from({ length: Math.floor(high / gap + 1e-9) - first + 1 }, (_, i) => (first + i) * gap);
}

/** The fewest digits, from three, that tell the ticks apart. */
function tickLabels(values, format) {
  for (let digits = 3; ; digits++) {
    const labels = values.map((value) => format(value, digits));
    if (digits === 8 || new Set(labels).size === labels.length) return labels;
  }
}

/** `share` maps a value to its height, from 0 to 1. */
function valueAxis(min, max, logarithmic) {
  if (min > max) return { values: [], share: () => 0 };
  if (min === max) return { values: [min], share: () => (min === 0 ? 0.03 : 0.5) };
  const warp = logarithmic ? Math.log10 : (value) => value;
  const pad = (warp(max) - warp(min)) * 0.05;
  const [low, high] = [warp(min) - pad, warp(max) + pad];
  const values = !logarithmic ? ticks(low, high, 4)
    : high - low > 2 ? ticks(low, high, 4, 1).map((power) => 10 ** power)
    : ticks(10 ** low, 10 ** high, 4).filter((value) => value > 0);
  return { values, share: (value) => (warp(value) - low) / (high - low) };
}

class Chart {
  constructor({ metric, title = metric, raw = false, fromZero = false }) {
    Object.assign(this, { metric, raw, fromZero, format: formatOf(metric), left: 0, width: 1 });
    this.logarithmic = this.visible = this.active = false;
    this.canvas = el("canvas");
    this.flag = el("span");
    this.readout = el("div.readout");
    this.hair = el("div.hair", { hidden: "" });
    this.brush = el("div.brush", { hidden: "" });
    this.tip = el("div.tip", { role: "status" });
    this.plot = el("div.plot",
      { tabindex: 0, role: "application", "aria-label": `${title} by step`, "aria-describedby": "chart-help" },
      this.canvas, this.brush, this.hair, this.tip);
    const scale = el("button", { "aria-pressed": false, "aria-label": `${title} on a log scale` }, "log");
    scale.onclick = () => {
      scale.setAttribute("aria-pressed", this.logarithmic = !this.logarithmic);
      this.draw();
    };
    this.node = el("figure.card", { "data-metric": metric },
      el("figcaption", el("h3", { title: metric }, title), this.flag, scale), this.readout, this.plot);

    steerByPointer(this);
    steerByKeys(this);
    new IntersectionObserver((entries) => {
      this.visible = entries.at(-1).isIntersecting;
      this.draw();
    }, { rootMargin: "200px" }).observe(this.node);
    listen("view", () => this.draw());
    listen("cursor", () => this.showCursor());
  }

  lines() {
    return shownRuns().map((run) => ({ run, series: run.metrics.get(this.metric) })).filter((x) => x.series);
  }

  xOf(step) {
    return this.left + ((step - view.range[0]) / (view.range[1] - view.range[0])) * this.width;
  }

  stepAt(x) {
    return view.range[0] + clamp((x - this.left) / this.width, 0, 1) * (view.range[1] - view.range[0]);
  }

  /** The logged step, of any run, that is nearest to `step`. */
  snap(step) {
    const found = this.lines().map(({ series }) => series.steps[nearest(series.steps, step)]);
    return found.sort((a, b) => Math.abs(a - step) - Math.abs(b - step))[0] ?? null;
  }

  draw() {
    if (!this.visible) return;
    const { clientWidth: width, clientHeight: height } = this.plot;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const admits = this.logarithmic ? (value) => value > 0 : () => true;
    const lines = this.lines().map((x) => ({ ...x, columns: x.series.columns(view.range, width, admits) }));
    const columns = lines.flatMap((line) => line.columns);
    const max = columns.reduce((most, column) => Math.max(most, column.max), -Infinity);
    const floor = this.fromZero && !this.logarithmic ? 0 : Infinity;
    const axis = valueAxis(columns.reduce((least, x) => Math.min(least, x.min), floor), max, this.logarithmic);
    const yOf = (value) => height - MARGIN.bottom - axis.share(value) * (height - MARGIN.top - MARGIN.bottom);

    this.drawAxes(pen, width, height, axis.values, yOf);
    pen.beginPath();
    pen.rect(this.left - 3, 0, this.width + 6, height);
    pen.clip();
    for (const line of lines) this.drawLine(pen, line, yOf);
    this.showFlag(lines);
    this.showCursor();
  }

  drawAxes(pen, width, height, values, yOf) {
    pen.font = `11px ${getComputedStyle(this.node).fontFamily}`;
    const labels = tickLabels(values, this.format);
    this.left = Math.max(22, ...labels.map((label) => pen.measureText(label).width)) + 8;
    this.width = width - this.left - MARGIN.right;
    pen.fillStyle = view.colours.rule;
    for (const value of values) pen.fillRect(this.left, Math.round(yOf(value)), this.width, 1);
    Object.assign(pen, { fillStyle: view.colours.muted, textBaseline: "middle", textAlign: "right" });
    values.forEach((value, i) => pen.fillText(labels[i], this.left - 7, yOf(value)));
    pen.textAlign = "center";
    const steps = ticks(...view.range, this.width / 62, 1);
    for (const step of steps) {
      const label = step && steps.every((x) => x % 1000 === 0) ? `${whole(step / 1000)}k` : whole(step);
      pen.fillText(label, Math.min(this.xOf(step), width - pen.measureText(label).width / 2), height - 8);
    }
  }

  drawLine(pen, { run, columns }, yOf) {
    const sparse = columns.length <= 24;
    // A run that is much shorter than the others would be smoothed flat.
    smooth(columns, this.raw ? 0 : Math.min(smoothingReach(), smoothingReach([run.first, run.last])));
    const trace = (alpha, lineWidth, valuesOf) => {
      Object.assign(pen, { globalAlpha: alpha, lineWidth, lineJoin: "round" });
      pen.beginPath();
      columns.forEach((column, i) => {
        if (!column.count) return;
        const x = this.xOf(column.step);
        if (!columns[i - 1]?.count) pen.moveTo(x, yOf(valuesOf(column)[0]));
        for (const value of valuesOf(column)) pen.lineTo(x, yOf(value));
      });
      pen.stroke();
    };
    pen.strokeStyle = pen.fillStyle = view.colours.runs[run.index % 8];
    pen.setLineDash([]);
    trace(this.raw ? 0.7 : 0.28, 1, (column) => [column.min, column.max]);
    pen.setLineDash(DASHES[(run.index >> 3) % DASHES.length]);
    trace(1, 1.75, (column) => [column.mean]);
    columns.forEach((column, i) => {
      if (!column.count || !(sparse || !(columns[i - 1]?.count || columns[i + 1]?.count))) return;
      pen.beginPath();
      pen.arc(this.xOf(column.step), yOf(column.mean), 2.25, 0, 2 * Math.PI);
      pen.fill();
    });
    pen.fillStyle = view.colours.bad;
    for (const column of columns) if (column.broken) pen.fillRect(this.xOf(column.step) - 1.5, 0, 3, 8);
  }

  showFlag(lines) {
    let [all, broken, zeros] = [0, 0, 0];
    for (const { series } of lines) {
      const values = series.between(...view.range);
      all += values.length;
      for (let i = 0; i < values.length; i++) {
        if (values[i] === 0) zeros++;
        else if (!Number.isFinite(values[i])) broken++;
      }
    }
    const exact = this.metric === GAP && all > 0 && zeros === all;
    fill(this.flag, broken > 0 && badge("bad", `${whole(broken)} not finite`), exact && badge("good", "exactly 0"));
  }

  /** The values at the cursor, or without one the last on show. They are never smoothed. */
  showCursor() {
    if (!this.visible) return;
    const { cursor, range } = view;
    const points = this.lines().map(({ run, series: { steps, values } }) => {
      const index = cursor === null ? bisect(steps, range[1] + 1) - 1 : nearest(steps, cursor);
      return { run, step: steps[index], value: values[index] };
    }).filter(({ run, step }) => step !== undefined && (cursor ?? run.last) <= run.last);
    const elsewhere = (step) => cursor !== null && step !== cursor && el("span.muted", ` at ${whole(step)}`);

    fill(this.readout, points.map(({ run, step, value }) =>
      el("span", swatch(run.index), this.format(value, 4), elsewhere(step))));
    const x = this.xOf(cursor);
    this.hair.hidden = cursor === null || cursor < range[0] || cursor > range[1];
    this.hair.style.left = `${x}px`;
    fill(this.tip, this.active && cursor !== null && [
      el("div.muted", el("span", this.metric), el("b", `step ${whole(cursor)}`)),
      points.map(({ run, step, value }) =>
        el("div", el("span", swatch(run.index), run.name), el("b", this.format(value, 7), elsewhere(step)))),
    ]);
    if (this.active) {
      const room = this.plot.clientWidth - this.tip.offsetWidth;
      this.tip.style.left = `${clamp(x - this.tip.offsetWidth / 2, Math.min(room, 0), Math.max(room, 0))}px`;
    }
  }

  point(step) {
    this.active = step !== null;
    setCursor(step);
  }
}
