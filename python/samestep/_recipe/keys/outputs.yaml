title: Checkpoints, logs and gates
intro: See [Running](../running.md) and [Metrics](../metrics.md).
---
checkpointing:
  may_change: true
  help: A checkpoint is a folder `step_N`, with a Hugging Face model in `model/` and the optimizer's
    state. Running the same command again resumes from the newest whole checkpoint.
checkpointing.enabled:
  type: flag
  default: true
  help: If false, the run neither saves nor resumes.
checkpointing.checkpoint_dir:
  type: text
  default: results/<recipe name>  # settings.py fills in the name.
  help: The folder for checkpoints. Only one run may use it at a time.
checkpointing.save_period:
  type: count
  default: 10
  help: Saves every this many steps. The run also saves at its end, when a signal stops it, and
    after a validation that ranks among the best `keep_top_k`.
checkpointing.keep_top_k:
  type: count|null
  default: 3
  help: Keeps this many of the best checkpoints, and always the latest. Null keeps all of them.
checkpointing.metric_name:
  type: metric|null
  default: val:accuracy
  if_unset: "`val:accuracy`, or the validation loss in a run without rewards"
  ignored_if: unmeasured_metric
  help: The metric that ranks checkpoints. Without one, the newest are kept. A `train:` metric also
    works without validation. If the run never logs the metric, a notice says so and all are kept.
checkpointing.higher_is_better:
  type: flag
  default: true
  if_unset: true, but false for a loss in SFT, DPO and distillation
  ignored_if: unmeasured_metric
  help: Whether a higher value of the metric makes a better checkpoint.
checkpointing.save_optimizer:
  type: flag
  default: true
  help: Saves Adam's moments. A checkpoint takes 14 bytes a parameter with them, and 6 without, in
    which case a resumed run starts with a fresh optimizer.
checkpointing.checkpoint_must_save_by:
  type: duration
  to_engine: false
  help: A time limit, such as a cluster job's. The run saves its last whole step in time and exits
    with status 75, so that it can be run again. No step starts with less time left than twice the
    longest step so far.
checkpointing.allow_changes:
  type: flag
  default: false
  help: Resumes even though the recipe, data, rewards or model differ from the checkpoint's. If the
    training rows differ, the epoch starts again.

logger:
  may_change: true
  help: Metrics always go to the console and to `metrics.jsonl`.
logger.log_dir:
  type: text
  default: logs
  help: The folder in which each run gets a folder `exp_NNN` for its logs.
logger.rollout_groups_per_step:
  type: natural|null
  default: 8
  help: How many of each step's groups are written to `rollouts.jsonl`. Null writes all of them.
logger.tensorboard_enabled:
  type: flag
  default: true
  help: Also writes the metrics for TensorBoard.
logger.wandb_enabled:
  type: switch|null
  default: false
  help: Also sends the metrics to Weights & Biases.
logger.wandb: {ignored_if: logger.wandb_enabled is off}
logger.wandb.{project,name,entity,group,job_type,tags,notes,id,mode}:
  type: any
  help: Arguments for `wandb.init`, which checks them.

gates:
  type: options
  default: {}
  may_change: true
  help: |
    Named conditions on the run's metrics, which are judged when it finishes. If one fails,
    `samestep train` exits with status 1. Null drops an inherited gate.

    ```yaml
    gates:
      exact: max(data["train/max_logprob_gap"]) == 0
      learns: mean(data["train/reward"], -5) > mean(data["train/reward"], 1, 6)
    ```

    `data["name"]` is a series, and `data["name"]["40"]` is its value at step 40. A gate may use
    arithmetic, comparisons, `in`, `and`, `or`, `not`, `len`, `abs`, `min(s)`, `max(s)`,
    `ratio_above(s, threshold)`, `median(s, range_start=1, range_end=0)` and
    `mean(s, range_start=1, range_end=0, ignore_top_p=0.0)`. A range leaves out its end, and a
    negative start, or an end of 0 or less, counts back from one past the last step. A gate fails if
    it meets a missing value or a NaN, and may have 2,000 characters, nested 100 deep.
