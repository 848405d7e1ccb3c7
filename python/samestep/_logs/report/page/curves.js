// Which charts the page has.

const REWARD = "train/reward";
const VALIDATION_REWARD = "validation/accuracy";
const GAP = "train/max_logprob_gap";
const MEMORY = "memory/peak_bytes";

// The first seven that were logged, so the last few stand in for validation and experts.
const HEADLINE = [
  { metric: REWARD, title: "Reward" },
  { metric: VALIDATION_REWARD, title: "Validation reward", raw: true },
  ...["validation/val_loss", "validation/loss", "validation-default/loss"].map((metric) => ({ metric, title: "Validation loss", raw: true })),
  { metric: "train/accuracy", title: "Pairs ranked right" },
  { metric: "train/mean_gen_tokens_per_sample", title: "Generated tokens per sample" },
  { metric: "train/approx_entropy", title: "Entropy" },
  { metric: GAP, title: "Sampler–trainer gap", raw: true, fromZero: true },
  { metric: MEMORY, title: "Peak memory", raw: true, fromZero: true },
  { metric: "moe/max_expert_load", title: "Busiest expert's load (1 is even)" },
  { metric: "train/grad_norm", title: "Gradient norm" },
  { metric: "train/loss", title: "Loss" },
];

// NeMo RL's names for these hold only if a reward is 1 for a right answer and 0 for a wrong one.
const RETITLED = new Map([[VALIDATION_REWARD, "mean reward"], ["validation/pass_k", "prompts with a reward above 0"]]);

const loggedNames = () => [...new Set(view.runs.flatMap((run) => [...run.metrics.keys()]))].sort();
const isLogged = (metric) => view.runs.some((run) => run.metrics.has(metric));

/** A chart for each reward function, where there are several. */
function functionCharts(prefix, title, raw) {
  const metrics = loggedNames().filter((metric) => metric.startsWith(prefix));
  return metrics.length < 2 ? []
    : metrics.map((metric) => ({ metric, title: `${title}: ${metric.slice(prefix.length)}`, raw }));
}

function showHeadline() {
  const charts = HEADLINE.filter(({ metric }) => isLogged(metric)).slice(0, 7).concat(
    functionCharts("train/reward/", "Reward", false), functionCharts("validation/reward/", "Validation reward", true));
  fill(byId("headline"), charts.map((chart) => new Chart(chart).node), isLogged(STEP_TIME) && phaseCard());
}

function showAllMetrics() {
  const families = [...Map.groupBy(loggedNames(), (name) => name.split("/")[0])].map(([family, members]) => {
    const title = (metric) => metric.slice(family.length + 1).replace(/^train\//, "") || metric;
    const charts = members.map((metric) => new Chart({ metric, title: RETITLED.get(metric) ?? title(metric) }));
    const node = el("details",
      el("summary", family, el("span.muted", ` ${members.length}`)),
      el("div.charts", charts.map((chart) => chart.node)));
    return { node, charts };
  });
  fill(byId("families"), families.map(({ node }) => node));
  byId("metric-filter").oninput = ({ target }) => {
    const wanted = target.value.trim().toLowerCase();
    for (const { node, charts } of families) {
      for (const chart of charts) chart.node.hidden = !chart.metric.toLowerCase().includes(wanted);
      node.hidden = charts.every((chart) => chart.node.hidden);
      node.open = wanted !== "";
    }
  };
}
