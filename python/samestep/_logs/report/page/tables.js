// The runs side by side: their results, gates and recipes.

const NONE = "–";
const MAIN_KEYS = [
  "policy.model_name", "policy.precision", "grpo.num_prompts_per_step",
  "grpo.num_generations_per_prompt", "policy.generation.max_new_tokens", "grpo.seed",
];

const OUTPUT_KEYS = ["checkpointing.checkpoint_dir", "logger.log_dir"]; // These nearly always differ.

const runLabel = (run) => [swatch(run.index), run.name];
const largest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const meanOf = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

/** From the mean of the first `share` of the values to that of the last. */
function trend(values, share) {
  const size = Math.max(Math.round(values.length * share), 1);
  const [before, after] = [values.subarray(0, size), values.subarray(-size)].map((x) => formatNumber(meanOf(x)));
  return [values.length > 1 && el("span.muted", `${before} → `), el("b", after)];
}

function showRuns() {
  const of = (metric, show) => (run) => (run.metrics.has(metric) ? show(run.metrics.get(metric).values) : NONE);
  const toggle = (run) => el("label", el("input", {
    type: "checkbox", checked: "", style: { accentColor: paint(run.index) },
    onchange: ({ target }) => {
      run.shown = target.checked;
      announce("runs");
      announce("view");
    },
  }), run.name);
  const passes = ({ gates }) => {
    const passed = gates.filter((gate) => gate.passed).length;
    return gates.length ? badge(passed === gates.length ? "good" : "bad", `${passed} of ${gates.length} pass`) : NONE;
  };
  const columns = [
    ["Run", toggle],
    ["Model", (run) => run.recipe.get("policy.model_name")?.split("/").filter(Boolean).at(-1) ?? NONE],
    ["Steps", (run) => whole(run.last)],
    ["Reward, first → last tenth", of(REWARD, (values) => trend(values, 0.1))],
    ["Validation reward, first → last", of(VALIDATION_REWARD, (values) => trend(values, 0))],
    ["Largest gap", of(GAP, (values) => formatNumber(largest(values)))],
    ["Time", of(STEP_TIME, (values) => formatSeconds(sumOf(values)))],
    ["Peak memory", of(MEMORY, (values) => formatOf(MEMORY)(largest(values)))],
    ["Gates", passes],
  ];
  fill(byId("runs"), table(columns.map(([name]) => name), view.runs.map((run) => columns.map(([, cell]) => cell(run)))));
  fill(byId("notes"), view.runs.map((run) => run.notes.map((note) => el("li", `${run.name}: ${note}`))));
}

function showGates() {
  const runs = shownRuns();
  const identity = (gate) => JSON.stringify([gate.name, gate.expression]);
  const gates = new Map(runs.flatMap((run) => run.gates).map((gate) => [identity(gate), gate]));
  const verdict = (gate) => (!gate ? NONE
    : [gate.passed ? badge("good", "Pass") : badge("bad", "Fail"), el("small", gate.detail)]);
  const rows = [...gates].map(([id, { name, expression }]) => [
    [name, el("small", expression)],
    ...runs.map((run) => verdict(run.gates.find((gate) => identity(gate) === id))),
  ]);
  fill(byId("verdicts"), rows.length ? table(["Gate", ...runs.map(runLabel)], rows)
    : el("p.empty", "No gates. A recipe names them under gates."));
}

function showRecipes() {
  const runs = shownRuns().filter((run) => run.recipe.size);
  const keys = [...new Set(runs.flatMap((run) => [...run.recipe.keys()]))].sort();
  const differs = (key) => new Set(runs.map((run) => run.recipe.get(key) ?? "null")).size > 1;
  // Keys that only some runs have tend to follow from one that they all have.
  const lacking = (key) => runs.some((run) => !run.recipe.has(key));
  const differing = keys.filter((key) => differs(key) && !OUTPUT_KEYS.includes(key))
    .sort((a, b) => lacking(a) - lacking(b));
  const rest = keys.filter((key) => !differing.includes(key));
  const brief = differing.length ? differing : MAIN_KEYS.filter((key) => keys.includes(key));
  const rows = (byId("all-keys").checked ? [...differing, ...rest] : brief).map((key) => [
    el("code", key),
    ...runs.map((run) => el(differing.includes(key) ? "b" : "span", run.recipe.get(key) ?? NONE)),
  ]);
  fill(byId("differing"), runs.length > 1 && `Differing in ${count(differing.length, "key")}, output folders aside.`);
  fill(byId("keys"), rows.length ? table(["Key", ...runs.map(runLabel)], rows) : el("p.empty", "No recipe."));
}
