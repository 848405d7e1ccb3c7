// One metric's card. Vega-Lite draws its curves, and only while the card is on screen.

const DASHES = [[], [5, 3], [1, 3]]; // For when the colours run out.

// Vega clears its container with innerHTML = "". The page's policy still refuses any other markup.
window.trustedTypes?.createPolicy("default", { createHTML: (markup) => (markup === "" ? "" : null) });
const EMBEDDING = {
  ast: true, // Vega then interprets its expressions, which it must because the policy forbids eval.
  expressionFunctions: { tickLabel: (metric, value) => formatOf(metric)(value, 8) },
  logLevel: 1, // Errors only. A chart is empty at first, and Vega would warn of that.
  renderer: "canvas", actions: false, tooltip: false, defaultStyle: false,
};

/** For each run, a faint line through every extreme and a strong one through the moving mean. */
function chartSpec({ metric, raw, fromZero, logarithmic, plot, node }) {
  const { rule, muted, bad } = view.colours;
  const scale = { padding: 6, nice: false, ...(logarithmic ? { type: "log" } : { zero: fromZero }) };
  const axis = { tickCount: 4, labelExpr: "datum.label && tickLabel(metric, datum.value)" };
  const curve = (field) => ({
    y: { field, type: "quantitative", scale, axis }, color: { field: "colour", scale: null }, detail: { field: "run" },
  });
  const line = { type: "line", clip: true, order: false, strokeJoin: "round" };
  const layer = [
    { transform: [{ fold: ["min", "max"] }], mark: { ...line, strokeWidth: 1, opacity: raw ? 0.7 : 0.28 }, encoding: curve("value") },
    { mark: { ...line, strokeWidth: 1.75, strokeDash: { expr: "datum.dash" } }, encoding: curve("mean") },
    { transform: [{ filter: "datum.dotted" }], mark: { type: "circle", size: 20, opacity: 1 }, encoding: curve("mean") },
    { transform: [{ filter: "datum.broken" }], mark: { type: "rule", clip: true, y: 0, y2: 8, strokeWidth: 3, color: bad } },
  ];
  const x = {
    field: "step", type: "quantitative", scale: { domain: { expr: "steps" }, nice: false },
    axis: { grid: false, tickCount: 4, tickMinStep: 1, format: ",d", labelOverlap: true },
  };
  return {
    layer, encoding: { x }, data: { name: "points" },
    params: [{ name: "metric", value: metric }, { name: "steps", value: view.all }],
    width: plot.clientWidth, height: plot.clientHeight, padding: { top: 6, right: 6, bottom: 2 },
    autosize: { type: "fit", contains: "padding", resize: true },
    config: {
      background: null, view: { stroke: null }, font: getComputedStyle(node).fontFamily,
      axis: { title: null, domain: false, ticks: false, gridColor: rule, labelColor: muted, labelFontSize: 11, labelPadding: 7 },
    },
  };
}

class Chart {
  constructor({ metric, title = metric, raw = false, fromZero = false }) {
    Object.assign(this, { metric, raw, fromZero, format: formatOf(metric), drawn: Promise.resolve() });
    this.logarithmic = this.visible = this.active = false;
    this.drawing = el("div.drawing");
    this.flag = el("span");
    this.readout = el("div.readout");
    this.hair = el("div.hair", { hidden: "" });
    this.brush = el("div.brush", { hidden: "" });
    this.tip = el("div.tip", { role: "status" });
    this.plot = el("div.plot",
      { tabindex: 0, role: "application", "aria-label": `${title} by step`, "aria-describedby": "chart-help" },
      this.drawing, this.brush, this.hair, this.tip);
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
    return this.vega.origin()[0] + this.vega.scale("x")(step);
  }

  stepAt(x) {
    return clamp(this.vega?.scale("x").invert(x - this.vega.origin()[0]) ?? 0, ...view.range);
  }

  /** The logged step, of any run, that is nearest to `step`. */
  snap(step) {
    const found = this.lines().map(({ series }) => series.steps[nearest(series.steps, step)]);
    return found.sort((a, b) => Math.abs(a - step) - Math.abs(b - step))[0] ?? null;
  }

  /** Vega draws asynchronously, so each drawing waits for the one before. */
  draw() {
    this.drawn = this.drawn.then(() => this.visible && this.update());
  }

  async update() {
    const spec = chartSpec(this);
    if (JSON.stringify(spec) !== this.compiled) {
      this.compiled = JSON.stringify(spec);
      this.vega?.finalize();
      this.vega = (await vegaEmbed(this.drawing, spec, EMBEDDING)).view;
    }
    const lines = this.lines();
    await this.vega.signal("steps", view.range).data("points", lines.flatMap((line) => this.points(line))).runAsync();
    this.showFlag(lines);
    this.showCursor();
  }

  points({ run, series }) {
    const columns = series.columns(view.range, this.plot.clientWidth, (value) => value > 0 || !this.logarithmic);
    // A run that is much shorter than the others would be smoothed flat.
    smooth(columns, this.raw ? 0 : Math.min(smoothingReach(), smoothingReach([run.first, run.last])));
    const style = { run: run.index, colour: view.colours.runs[run.index % 8], dash: DASHES[(run.index >> 3) % DASHES.length] };
    return columns.map((column, i) => {
      const isAlone = !columns[i - 1]?.count && !columns[i + 1]?.count;
      const dotted = (columns.length <= 24 || isAlone) && column.step === clamp(column.step, ...view.range);
      return { ...column, ...style, dotted };
    });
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

  /** The values at the cursor, or the last visible ones if there is no cursor. They are not smoothed. */
  showCursor() {
    if (!this.visible || !this.vega) return;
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
