# Samples may be one step old.
grpo:
  async_grpo: {enabled: true, max_trajectory_age_steps: 1}
loss_fn: {use_importance_sampling_correction: true}
gates:
  gap: null
  fresh_gap: max(data["validation/max_logprob_gap"]) == 0
  age: max(data["train/max_trajectory_age"]) <= 1
