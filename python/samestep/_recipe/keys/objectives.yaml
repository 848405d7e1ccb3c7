title: SFT, DPO and distillation
intro: |
  A recipe with a top-level section `sft`, `dpo` or `distillation` has that objective, and not GRPO.
  It may have only one of the four. See [SFT and DPO](../sft.md) and
  [Distillation](../distillation.md). In SFT and DPO nothing is sampled, and a step is one update on
  `policy.train_global_batch_size` rows.
---
"{sft,dpo,distillation}.max_num_steps":
  type: natural|null
  default: 1000000
  if_unset: no limit
  may_change: true
  help: As `grpo.max_num_steps`.
"{sft,dpo,distillation}.max_num_epochs":
  type: count|null
  default: 1
  if_unset: 1, or no limit if `max_num_steps` is set
  may_change: true
  help: As `grpo.max_num_epochs`.
"{sft,dpo,distillation}.seed": {type: natural, default: 42, help: As `grpo.seed`.}
"{sft,dpo,distillation}.val_period":
  type: period
  default: 10
  <<: &when_to_validate {may_change: true, ignored_if: no validation}
  help: As `grpo.val_period`.
"{sft,dpo,distillation}.{val_at_start,val_at_end}":
  type: flag
  default: false
  <<: *when_to_validate
  help: As under `grpo`.
"{sft,dpo}.val_batches":
  type: limit
  default: 8
  ignored_if: no validation
  help: Validation takes the first this many batches of rows. 0 and -1 mean all of them.
"{sft,dpo}.val_global_batch_size":
  type: count
  default: 32
  ignored_if: no validation
  help: The rows in each of those batches.
sft.only_unmask_final:
  type: flag
  default: false
  help: Trains on a conversation's last assistant message alone.

dpo.reference_policy_kl_penalty:
  type: positive
  default: 0.05
  help: The paper's β. A reply's reward is the sum of its tokens' logprobs less the reference's, and
    a pair's preference loss is −log σ(β · (chosen reward − rejected reward)).
dpo.preference_average_log_probs:
  type: flag
  default: false
  help: Makes the reward a mean over the reply's tokens, and not a sum.
dpo.preference_loss_weight: {type: nonnegative, default: 1.0, help: The weight of that loss.}
dpo.sft_loss_weight:
  type: nonnegative
  default: 0.0
  refused_if: {it is 0 and .preference_loss_weight is 0: "is 0, as is preference_loss_weight"}
  help: The weight of a second loss, which is minus the sum of the chosen reply's logprobs.
dpo.sft_average_log_probs:
  type: flag
  default: ${dpo.preference_average_log_probs}
  help: Makes that a mean over the reply's tokens.

distillation.num_prompts_per_step: {type: count, default: 32, help: Prompts in one step.}
distillation.num_generations_per_prompt:
  type: count
  default: 1
  help: Replies that the policy samples for each prompt.
distillation.max_rollout_turns: {type: count, help: As `grpo.max_rollout_turns`.}
distillation.max_val_samples:
  type: count|null
  default: 256
  ignored_if: no validation
  help: As `grpo.max_val_samples`.
distillation.topk_logits_k:
  type: count
  default: 64
  help: At each token, the loss compares the two models on the teacher's k likeliest tokens.
loss_fn.kl_type:
  type: forward|reverse|mixed
  default: mixed
  help: Distillation's loss. `forward` is KL(teacher ‖ policy), and `reverse` is KL(policy ‖
    teacher). Both models are renormalised over the top k, at the sampling temperature.
loss_fn.mixed_kl_weight:
  type: fraction
  default: 0.5
  ignored_if: .kl_type is not mixed
  help: The share of the forward KL in `mixed`.
loss_fn.zero_outside_topk:
  type: flag
  default: false
  help: Does not renormalise the policy, and gives the teacher a logprob of −100 outside its top k.
    The policy then pays for any probability that it has there.

teacher:
  help: The model that distillation and the `opd` estimator learn from. It must have the policy's
    tokenizer, and may be of any family. The ranks that train also hold it, in `policy.precision`.
teacher.model_name:
  type: text
  if_unset: none, it is required
  help: As `policy.model_name`.
teacher.hf_config_overrides:
  type: options
  default: {}
  help: Values that replace those in the teacher's `config.json`.
teacher.precision:
  type: bfloat16|float32
  refused_if:
    it is set and it is not policy.precision: must equal policy.precision; remove it
  help: Accepted for NeMo RL's recipes.
teacher.quantisation.format:
  type: fp8|mxfp8
  help: Keeps the teacher's matrices in 8 bits, as `policy.generation.quantisation.format` does.
teacher.{tensor,context,expert}_parallel_size:
  type: count
  if_unset: that of the teacher's enabled `dtensor_cfg` or `megatron_cfg`, or else 1
  may_change: true
  help: The teacher's layout, over the ranks that train.
teacher.{dtensor,megatron}_cfg.enabled:
  type: flag
  default: false
  may_change: true
  help: Whether that section's sizes apply.
teacher.dtensor_cfg.{tensor,context,expert}_parallel_size: &size
  {type: count, may_change: true, ignored_if: .enabled is off, help: NeMo RL's name for that size.}
teacher.megatron_cfg.{tensor_model,context,expert_model}_parallel_size: *size
