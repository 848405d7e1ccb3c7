// Reads the data, and wires the controls that the whole page shares.

function applyTheme() {
  const [rule, muted, bad] = ["rule", "muted", "bad"].map((name) => resolveColour(`var(--${name})`));
  view.colours = { rule, muted, bad, runs: Array.from({ length: 8 }, (_, i) => resolveColour(paint(i))) };
  announce("view");
}

function wireHeader() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.onchange = applyTheme;
  byId("theme").onclick = () => {
    const { style } = document.documentElement;
    const dark = style.colorScheme ? style.colorScheme === "dark" : system.matches;
    style.colorScheme = dark ? "light" : "dark";
    applyTheme();
  };
  for (const link of document.querySelectorAll("nav a")) {
    // In a notebook's frame, following the link would load the notebook's own address.
    link.onclick = (event) => {
      if (window === top) return;
      event.preventDefault();
      byId(link.hash.slice(1)).scrollIntoView();
    };
  }
  byId("zoom-out").onclick = () => setRange(...view.all);
  byId("smoothing").oninput = () => announce("view");
  listen("view", () => {
    view.smoothing = byId("smoothing").value / 100;
    const [low, high] = view.range;
    fill(byId("window"), smoothingReach() ? count(2 * smoothingReach() + 1, "step") : "off");
    fill(byId("zoom-out"), `Steps ${whole(low)} to ${whole(high)} · Show all`).hidden =
      low === view.all[0] && high === view.all[1];
  });
}

async function main() {
  const [data, ...rollouts] = document.querySelectorAll('script[type="application/json"]');
  view.runs = await Promise.all(JSON.parse(data.textContent).map((run, i) => loadRun(run, i, rollouts[i])));
  const first = Math.min(...view.runs.map((run) => run.first));
  view.range = view.all = [first, Math.max(first + 1, ...view.runs.map((run) => run.last))];
  document.title = `${view.runs.map((run) => run.name).join(", ")} · Samestep`;

  wireHeader();
  showRuns();
  showHeadline();
  showAllMetrics();
  listen("runs", showGates);
  listen("runs", showRecipes);
  byId("all-keys").onchange = showRecipes;
  announce("runs");
  new RolloutBrowser();
  applyTheme();
  addEventListener("resize", () => announce("view"));
  document.querySelector("main").ariaBusy = false;
}

main().catch((error) => {
  fill(byId("runs"), el("p.empty", `This page needs a browser of 2024 or later. It stopped at: ${error}`));
  throw error;
});
