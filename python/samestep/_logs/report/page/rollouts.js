// The browser of rollouts: a run, one of its steps, one of that step's groups.

/** A run's groups, parsed when they are first wanted. */
function groupsOf(run) {
  if (run.groups) return run.groups;
  run.groups = JSON.parse(run.rolloutBlock.textContent).sort((a, b) => a.step - b.step);
  run.rewardRange = [Infinity, -Infinity];
  let opening = run.groups[0]?.prompt ?? "";
  for (const group of run.groups) {
    group.prompt ??= "";
    group.rewards = group.samples.filter(({ reward }) => reward !== null).map(({ reward }) => parse(reward));
    for (const reward of group.rewards.filter(Number.isFinite)) {
      run.rewardRange = [Math.min(run.rewardRange[0], reward), Math.max(run.rewardRange[1], reward)];
    }
    while (!group.prompt.startsWith(opening)) opening = opening.slice(0, opening.length * 0.9);
  }
  // The lines that every prompt starts with, such as a system prompt, tell no two groups apart.
  run.sharedLength = opening === run.groups[0]?.prompt ? 0 : opening.lastIndexOf("\n") + 1;
  return run.groups;
}

const rewardsDiffer = (group) => new Set(group.rewards).size > 1;
const parse = (text) => Number(text.replace("inf", "Infinity"));

function highlighted(text, pattern) {
  if (!pattern) return text;
  return text.split(pattern).map((piece, i) => (i % 2 ? el("mark", piece) : piece));
}

function groupButton(run, group, onclick) {
  const [low, high] = run.rewardRange;
  const square = (reward) => {
    const share = high > low ? (reward - low) / (high - low) : Number(reward > 0);
    return el("i", { style: { background: `color-mix(in srgb, var(--good) ${100 * share}%, var(--rule))` } });
  };
  const snippet = group.prompt.slice(run.sharedLength, run.sharedLength + 300)
    .replace(/<\|[^|]*\|>(system|user|assistant)?/g, " ").trim();
  return el("button", { onclick },
    el("span.snippet", snippet || `Row ${group.row}`),
    el("span.strip", group.rewards.toSorted((a, b) => b - a).slice(0, 64).map(square),
      el("span.muted", group.rewards.length ? `mean ${formatNumber(meanOf(group.rewards))}` : "unscored")));
}

function advantageCell(advantage, longest) {
  const width = `${(50 * Math.abs(advantage)) / longest || 0}%`;
  const bar = el("i", { style: { width, [advantage < 0 ? "right" : "left"]: "50%" } });
  return el(`span.${advantage > 0 ? "good" : advantage < 0 ? "bad" : "muted"}`,
    el("span.lever", bar), (advantage > 0 ? "+" : "") + formatNumber(advantage));
}

/** `parts` are the environment's and the policy's in turn. */
function sampleText({ parts }, pattern) {
  const block = (text) => el("pre", text ? highlighted(text, pattern) : el("span.muted", "(no text)"));
  if (parts.length === 2 && !parts[0]) return block(parts[1]);
  return parts.map((text, i) => (i % 2 === 1
    ? el("div.turn", el("small", `Policy, turn ${(i + 1) / 2}`), block(text))
    : text !== "" && el("div.turn.environment", el("small", "Environment"), block(text))));
}

function groupDetail(group, pattern) {
  const rank = ({ reward }) => (reward === null ? -Infinity : parse(reward));
  const samples = group.samples.toSorted((a, b) => rank(b) - rank(a) || 0);
  const longest = largest(samples.map(({ advantage }) => Math.abs(parse(advantage)) || 0));
  const alike = Map.groupBy(samples, (sample) => JSON.stringify(sample));
  const rows = [...alike.values()].map(([sample, ...copies]) => [
    [
      sample.reward === null ? el("span.muted", "unscored") : el("b", formatNumber(parse(sample.reward), 4)),
      copies.length > 0 && el("span.muted", { title: "Identical samples" }, ` ×${copies.length + 1}`),
      sample.scores.length > 1
        && sample.scores.map(([name, score]) => el("div.muted", `${name} ${formatNumber(parse(score), 4)}`)),
    ],
    advantageCell(parse(sample.advantage), longest),
    [
      whole(sample.tokens), el("span.muted", ` · ${sample.finish}`),
      sample.turns > 1 && el("div.muted", count(sample.turns, "turn")),
      sample.masked && el("div", badge("bad", "masked")),
    ],
    [sampleText(sample, pattern), sample.extras.map(([name, text]) => el("div.muted", `${name}: ${text}`))],
  ]);
  const facts = [`Step ${whole(group.step)}`, group.row && `row ${group.row}`, count(samples.length, "sample")];
  return [
    el("div.prompt",
      el("p.muted", facts.filter(Boolean).join(" · ")),
      el("pre", highlighted(group.prompt, pattern)),
      group.answer !== undefined && el("p", el("span.muted", "Answer "), el("code", group.answer))),
    table(["Reward", "Advantage", "Tokens", "Sample"], rows),
  ];
}

function describeKept(run) {
  const groups = groupsOf(run);
  const logged = count(run.loggedGroups, "logged group");
  if (!run.loggedGroups) return "None was logged. See logger.rollout_groups_per_step.";
  if (groups.length === run.loggedGroups) return `All ${logged}, from ${count(run.loggedSteps, "step")}.`;
  const steps = new Set(groups.map((group) => group.step)).size;
  return `${whole(groups.length)} of ${logged}, from ${whole(steps)} of ${count(run.loggedSteps, "step")} `
    + `across the run. The other ${whole(run.loggedGroups - groups.length)} did not fit on this page, `
    + "and are in rollouts.jsonl.";
}

class RolloutBrowser {
  constructor() {
    this.step = Infinity;
    const runs = fill(byId("rollout-run"), view.runs.map((run) => el("option", run.name)));
    runs.hidden = view.runs.length === 1;
    runs.selectedIndex = Math.max(view.runs.findIndex((run) => run.loggedGroups), 0);
    runs.onchange = byId("search").oninput = byId("mixed").onchange = () => this.filter();
    byId("scrubber").oninput = ({ target }) => this.showStep(this.steps[target.value]);
    byId("step").onchange = ({ target }) => this.showStep(Number(target.value.replace(/\D/g, "")));
    byId("groups").onkeydown = (event) => {
      const next = { ArrowUp: "previousSibling", ArrowDown: "nextSibling" }[event.key];
      if (!next) return;
      event.preventDefault();
      event.target[next]?.focus();
      event.target[next]?.click();
    };
    listen("step", (step) => {
      if (!this.run.shown && shownRuns().length) runs.selectedIndex = shownRuns()[0].index;
      this.step = step ?? this.step;
      this.filter();
      byId("scrubber").focus({ preventScroll: true });
      byId("rollouts").scrollIntoView();
    });
    this.filter();
  }

  filter() {
    this.run = view.runs[byId("rollout-run").selectedIndex];
    const [wanted, mixed] = [byId("search").value, byId("mixed").checked];
    this.pattern = wanted && new RegExp(`(${wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    const mentions = ({ prompt, samples }) =>
      this.pattern.test(prompt) || samples.some(({ parts }) => parts.some((text) => this.pattern.test(text)));
    const groups = groupsOf(this.run).filter((group) =>
      (!mixed || rewardsDiffer(group)) && (!wanted || mentions(group)));
    this.byStep = Map.groupBy(groups, (group) => group.step);
    this.steps = [...this.byStep.keys()];
    fill(byId("kept"), describeKept(this.run));
    fill(byId("matches"), (wanted !== "" || mixed) && count(groups.length, "group"));
    this.showStep(this.step);
  }

  /** Or the nearest that has a group. It opens on one that gives a gradient. */
  showStep(wanted) {
    const index = nearest(this.steps, wanted);
    const groups = this.byStep.get(this.steps[index]) ?? [];
    this.step = this.steps[index] ?? wanted;
    Object.assign(byId("scrubber"), { max: this.steps.length - 1, value: index, ariaValueText: `step ${this.step}` });
    byId("step").value = groups.length ? this.step : "";
    const buttons = groups.map((group, chosen) => groupButton(this.run, group, () => {
      buttons.forEach((button, i) => Object.assign(button, { ariaPressed: i === chosen, tabIndex: i === chosen ? 0 : -1 }));
      fill(byId("group"), groupDetail(group, this.pattern)).scrollTop = 0;
      const prompt = byId("group").querySelector("pre");
      if (!this.pattern) prompt.scrollTop = prompt.scrollHeight; // The question comes last.
    }));
    fill(byId("groups"), buttons);
    if (buttons.length) buttons[Math.max(groups.findIndex(rewardsDiffer), 0)].click();
    else fill(byId("group"), el("p.empty", "No group to show."));
  }
}
