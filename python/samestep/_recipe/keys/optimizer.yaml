title: Optimizer and schedules
intro: |
  The optimizer is AdamW. A schedule advances once a step, however many updates the step makes.

  ```yaml
  policy: {lr: 1e-5, lr_schedule: cosine, warmup_steps: 10, min_lr: 1e-6}
  grpo: {max_num_steps: 200}
  ```

  A warm-up does not shrink to fit a short run. A decay spans the run, unless you set its length.
  With `policy.megatron_cfg`, keys that you leave unset take [Megatron's values](#backend-spellings).
---
policy.lr:
  type: nonnegative
  if_unset: 5e-6
  to_engine: false
  help: The peak learning rate.
policy.lr_schedule:
  type: constant|linear|cosine|inverse_sqrt|wsd
  if_unset: the backend's schedule, such as `policy.scheduler`
  help: How the learning rate decays after the warm-up. `wsd` (warmup-stable-decay) holds it and
    then cools down. Setting this replaces the backend's whole schedule, including its warm-up.
policy.warmup_steps:
  type: natural
  if_unset: 0
  <<: &schedule_detail
    to_engine: false
    refused_if:
      it is set and .lr_schedule is null: needs policy.lr_schedule, such as constant or cosine
  help: Steps over which the learning rate rises linearly to `policy.lr`.
policy.warmup_lr:
  type: nonnegative
  if_unset: a tenth of `policy.lr`
  <<: *schedule_detail
  help: The learning rate at which the warm-up starts. It may not exceed `policy.lr`.
policy.decay_steps:
  type: count
  if_unset: "`grpo.max_num_steps`, which must then be set"
  <<: *schedule_detail
  help: The step at which the decay ends, counting the warm-up. Set it to keep the schedule from
    stretching when a resumed run raises `grpo.max_num_steps`.
policy.min_lr:
  type: nonnegative
  if_unset: 0
  <<: *schedule_detail
  help: The learning rate at the end of the decay and after it. It may not exceed `policy.lr`.
policy.cooldown_steps:
  type: count
  <<: *schedule_detail
  help: The length of the final cool-down, which the `wsd` schedule requires.
policy.cooldown_shape:
  type: linear|cosine|exponential|minus_sqrt
  if_unset: linear
  <<: *schedule_detail
  help: The curve of the `wsd` schedule's cool-down.
policy.scheduler:
  type: any  # schedules.py checks it.
  default:
    - name: torch.optim.lr_scheduler.LinearLR
      kwargs: {start_factor: 0.1, end_factor: 1.0, total_iters: 50}
    - name: torch.optim.lr_scheduler.ConstantLR
      kwargs: {factor: 1.0, total_iters: 10000000000}
    - milestones: [50]
  if_unset: a warm-up from a tenth of `policy.lr` over 50 steps, then constant
  to_engine: false
  ignored_if: {policy.megatron_cfg is enabled: policy.megatron_cfg has its own optimizer}
  help: >
    The schedule in torch's terms, used unless `policy.lr_schedule` is set. It is one
    `{name, kwargs}` that names `LinearLR`, `ConstantLR`, `CosineAnnealingLR` or `ExponentialLR` in
    `torch.optim.lr_scheduler`, or a list of them that ends in `{milestones: [...]}`, or null for a
    constant rate. As in torch, the cosine climbs again after `T_max`, here for up to 500 cycles.
policy.adam_betas:
  type: betas
  if_unset: [0.9, 0.999]
  to_engine: false
  help: The decay rates of Adam's first and second moments.
policy.adam_eps:
  type: positive
  if_unset: 1e-8
  to_engine: false
  help: The constant that Adam adds to its denominator.
policy.max_grad_norm:
  type: number|null
  default: 1.0
  overridden_by: policy.megatron_cfg.optimizer.clip_grad
  help: Gradients are scaled down to this global norm. Null or 0 turns clipping off.
policy.weight_decay:
  type: nonnegative
  if_unset: 0.01
  to_engine: false
  help: AdamW's decoupled weight decay.
policy.weight_decay_schedule:
  type: constant|linear|cosine
  if_unset: constant
  help: How the weight decay moves to `policy.final_weight_decay` over `grpo.max_num_steps`.
policy.final_weight_decay:
  type: nonnegative
  to_engine: false
  help: The weight decay at the end of the run, which a linear or cosine schedule requires.
policy.decay_vectors:
  type: flag
  if_unset: true, but false with `policy.megatron_cfg`
  to_engine: false
  help: Whether weight decay also applies to biases and normalisation weights.
