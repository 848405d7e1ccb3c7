title: LoRA
intro: |
  LoRA freezes the model and trains a low-rank term beside each chosen matrix:
  y = x Wᵀ + (alpha / rank) x Aᵀ Bᵀ. The model then takes 2 bytes a parameter instead of 20. NeMo RL's
  keys work too, in the section of the trainer that is enabled, and `policy.lora` wins where both
  are set. See [LoRA](../lora.md).

  ```yaml
  policy:
    lr: 1e-4
    lora: {rank: 16, targets: [q_proj, v_proj]}
  ```
---
policy.lora:
  may_change: true  # lora.py adds these keys to the identity.
  on_resume: must not change, even with `checkpointing.allow_changes`
  to_engine: false
  help: If `policy.model_name` is an adapter, it keeps its rank, alpha and modules, and a recipe
    that sets others is refused.
policy.lora.enabled:
  type: flag
  if_unset: true if there is a rank
  help: Trains adapters instead of the whole model. Set this alone to go on training an adapter.
policy.lora.rank:
  type: count
  if_unset: 8
  help: The adapters' rank. On CUDA, adapted experts are far slower unless it is a multiple of 8.
policy.lora.alpha:
  type: positive
  if_unset: 32
  help: An adapter's output is scaled by alpha / rank.
policy.lora.targets:
  type: text|texts
  if_unset: all-linear
  help: The modules to adapt, by their names in transformers or any ending of those, such as
    `q_proj`, with `*` as a wildcard. A name that matches nothing is refused. `all-linear` is every
    linear layer, experts included. Embeddings, the head and routers are never adapted, and Mamba's
    `out_proj` only if it is named here.

policy.{dtensor_cfg.lora_cfg,automodel_cfg.lora_cfg,megatron_cfg.peft}:
  may_change: true  # lora.py adds these keys to the identity, under names that no trainer has.
  on_resume: must not change, even with `checkpointing.allow_changes`
  ignored_if: {.enabled is off: LoRA is switched off}
  help: NeMo RL's sections for LoRA.
policy.{dtensor_cfg.lora_cfg,automodel_cfg.lora_cfg,megatron_cfg.peft}.enabled:
  type: flag
  if_unset: false
  help: Trains adapters instead of the whole model.
policy.{dtensor_cfg.lora_cfg,automodel_cfg.lora_cfg,megatron_cfg.peft}.dim:
  type: count
  default: 8
  help: As `policy.lora.rank`.
policy.{dtensor_cfg.lora_cfg,automodel_cfg.lora_cfg,megatron_cfg.peft}.alpha:
  type: positive
  default: 32
  help: As `policy.lora.alpha`.
policy.{dtensor,automodel}_cfg.lora_cfg.target_modules:
  type: texts
  if_unset: all that can be adapted
  ignored_if: {.match_all_linear is on: "match_all_linear is set, and wins"}
  help: As `policy.lora.targets`.
policy.megatron_cfg.peft.target_modules:
  type: texts
  if_unset: all that can be adapted
  help: As for `lora_cfg`. In either section, Megatron's `linear_qkv`, `linear_proj`, `linear_fc1`
    and `linear_fc2` may stand for the last part of a name.
policy.{dtensor_cfg.lora_cfg,automodel_cfg.lora_cfg,megatron_cfg.peft}.exclude_modules:
  type: texts
  help: Modules that are not adapted, even if `target_modules` matches them.
policy.{dtensor,automodel}_cfg.lora_cfg.match_all_linear:
  type: flag
  help: Adapts every module that can be adapted, whatever `target_modules` says.
policy.{dtensor_cfg.lora_cfg,automodel_cfg.lora_cfg,megatron_cfg.peft}.dropout:
  type: fraction
  refused_if: {it is above 0: would make sampler and trainer disagree; set it to 0}
  help: Only 0 is supported, since dropout would give sampler and trainer different logprobs.
policy.{dtensor,automodel}_cfg.lora_cfg.lora_A_init:
  type: xavier|uniform|kaiming
  default: xavier
  help: How A is initialised. `xavier` is normal with variance 2 / (inputs + dim). The other two
    are both uniform within ±1 / √inputs, as in PEFT.
policy.megatron_cfg.peft.lora_A_init_method:
  type: xavier|kaiming|normal
  default: xavier
  help: As `lora_A_init`. `normal` has a standard deviation of 0.2.
policy.megatron_cfg.peft.lora_B_init_method:
  type: zero
  help: B always starts at zero, so that training starts from the base model.
