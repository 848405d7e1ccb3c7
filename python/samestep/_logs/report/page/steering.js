// What the pointer and the keyboard do to a chart.

function steerByPointer(chart) {
  const { plot, brush } = chart;
  const xOf = (event) => event.clientX - plot.getBoundingClientRect().left;
  let anchor = null;
  const release = () => {
    anchor = null;
    brush.hidden = true;
  };
  plot.onpointerdown = (event) => {
    if (event.button !== 0) return;
    anchor = xOf(event);
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    const x = clamp(xOf(event), 0, plot.clientWidth);
    chart.point(chart.snap(chart.stepAt(x)));
    brush.hidden = anchor === null;
    Object.assign(brush.style, { left: `${Math.min(anchor, x)}px`, width: `${Math.abs(x - anchor)}px` });
  };
  plot.onpointerup = (event) => {
    if (anchor === null) return;
    const [from, to] = [anchor, xOf(event)].sort((a, b) => a - b);
    release();
    if (to - from > 4) setRange(chart.stepAt(from), chart.stepAt(to));
    else announce("step", chart.snap(chart.stepAt(to)));
  };
  plot.onpointercancel = release;
  plot.onpointerleave = () => chart.point(null);
}

function steerByKeys(chart) {
  const go = (step) => {
    const [low, high] = view.range;
    const shift = step - clamp(step, low, high);
    if (shift) setRange(low + shift, high + shift);
    chart.point(step);
  };
  const move = (from, by) => {
    const next = chart.lines().map(({ series: { steps } }) =>
      steps[clamp(by > 0 ? bisect(steps, from + 1) + by - 1 : bisect(steps, from) + by, 0, steps.length - 1)]);
    const ahead = next.filter((step) => (step - from) * by > 0);
    go(ahead.length ? (by > 0 ? Math.min : Math.max)(...ahead) : from);
  };
  const zoom = (at, times) => setRange(...view.range.map((step) => at + (step - at) * times));
  const keys = {
    ArrowLeft: (at, stride) => move(at, -stride),
    ArrowRight: (at, stride) => move(at, stride),
    Home: () => go(chart.snap(view.all[0])),
    End: () => go(chart.snap(view.all[1])),
    "+": (at) => zoom(at, 0.5),
    "=": (at) => zoom(at, 0.5),
    "-": (at) => zoom(at, 2),
    Escape: () => setRange(...view.all),
    Enter: (at) => announce("step", at),
  };
  chart.plot.onkeydown = (event) => {
    const at = view.cursor ?? chart.snap(view.range[1]);
    if (!keys[event.key] || at === null || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key](at, event.shiftKey ? Math.ceil((view.range[1] - view.range[0]) / 20) : 1);
  };
  chart.plot.onfocus = () => chart.point(view.cursor ?? chart.snap(view.range[1]));
  chart.plot.onblur = () => chart.point(null);
}
