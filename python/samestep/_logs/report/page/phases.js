// Where a step's time goes: a stacked bar for each run, over the steps on show.

const STEP_TIME = "timing/train/total_step_time";
const WAITING = "timing/train/exposed_generation";
const PHASES = [
  ["Sampling", "timing/train/generation"],
  ["Scoring", "timing/train/reward_calculation"],
  ["Logprobs", "timing/train/policy_and_reference_logprobs"],
  ["Training", "timing/train/policy_training"],
  ["Refit", "timing/train/prepare_for_generation/total"],
  ["Validation", "timing/validation/total_validation_time"],
  ["Saving", "timing/train/checkpointing"],
];
const PHASE_NAMES = [...PHASES.map(([name]) => name), "Other"];
const PHASE_COLOURS = [4, 5, 6, 2, 3, 0, 1, 7]; // The runs' first colours go to the rarest phases.

const sumOf = (values = []) => values.reduce((sum, x) => (Number.isFinite(x) ? sum + x : sum), 0);

/** Mean seconds a step, in the order of PHASE_NAMES. */
function phaseSeconds(run) {
  const range = [Math.max(view.range[0], 1), view.range[1]]; // Step 0 is a validation alone.
  const steps = run.metrics.get(STEP_TIME)?.between(...range).length;
  if (!steps) return null;
  const mean = (metric) => sumOf(run.metrics.get(metric)?.between(...range)) / steps;
  const seconds = PHASES.map(([, metric]) => mean(metric));
  // Sampling and scoring then overlap training, and only the wait for them is part of a step.
  if (run.metrics.has(WAITING)) seconds.splice(0, 2, mean(WAITING), 0);
  return [...seconds, Math.max(mean(STEP_TIME) - sumOf(seconds), 0)];
}

function phaseBar({ run, seconds }) {
  const total = sumOf(seconds);
  const parts = seconds.map((time, i) => [time, i]).filter(([time]) => time > 0);
  const describe = ([time, i]) => `${PHASE_NAMES[i]}: ${formatSeconds(time)}`;
  const overlapped = run.metrics.has(WAITING) && el("span.muted", " (overlapped)");
  return el("div",
    el("div.total", el("span", run.name, overlapped), el("span", formatSeconds(total).replace(" ", "\u00a0"))),
    el("div.stack",
      { role: "img", "aria-label": parts.map(describe).join(", ") },
      parts.map(([time, i]) => el("span", {
        title: describe([time, i]),
        style: { flex: `${(1000 * time) / total} 0 0`, background: paint(PHASE_COLOURS[i]) },
      }))));
}

function phaseCard() {
  const body = el("div.phases");
  listen("view", () => {
    const bars = shownRuns().map((run) => ({ run, seconds: phaseSeconds(run) })).filter((x) => x.seconds);
    const shares = (i) => bars.map(({ seconds }) => `${Math.round((100 * seconds[i]) / sumOf(seconds))}%`);
    const legend = PHASE_NAMES.map((name, i) => bars.some(({ seconds }) => seconds[i] > 0) &&
      el("div", swatch(PHASE_COLOURS[i]), name, bars.length <= 2 && el("span.muted", shares(i).join(" / "))));
    fill(body, bars.map(phaseBar), el("div.legend", legend));
  });
  return el("figure.card", { id: "phases" }, el("figcaption", el("h3", "Time by phase, per step")), body);
}
