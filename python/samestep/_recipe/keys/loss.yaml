title: Loss
intro: |
  The loss is mean(w · ℓ) + β · mean(K) − α · mean(H), with a policy term ℓ, an importance weight w,
  a KL term K and the entropy H. By default ℓ is PPO's clipped objective, max(−A·r, −A·r̄), where A is the advantage,
  r = exp(c − o), and r̄ is r after clipping. Each generated token has four logprobs, all at the
  sampling temperature:

  | Symbol | Computed by | Top-k and top-p |
  |---|---|---|
  | g | The sampler | Applied |
  | o | The trainer, before the step's first update | Applied |
  | c | The trainer now. Only this one has a gradient | Applied, except in the KL term |
  | q | The reference model, which is the frozen initial model | Not applied |

  A token outside the trainer's top-k or top-p set, which can only happen off-policy, is masked and
  counted in `train/tokens_outside_filter`. Below, sg stops the gradient.
---
loss_fn.function:
  type: text
  to_engine: false
  help: Your own ℓ, as `file.py:function` or `module:function`, which gets tensors with a value for
    each token. See [Algorithms](../algorithms.md#your-own-loss).
loss_fn.ratio_clip_min:
  type: nonnegative
  default: 0.2
  ignored_if: &own_loss {.function is set: loss_fn.function takes the clipped objective's place}
  help: The ratio r is clipped from below at 1 minus this.
loss_fn.ratio_clip_max:
  type: nonnegative
  default: 0.2
  ignored_if: *own_loss
  help: The ratio r is clipped from above at 1 plus this.
loss_fn.ratio_clip_c:
  type: number
  refused_if: {it is set and it is not above 1: must be above 1}
  ignored_if: *own_loss
  help: Dual clipping. Where A is negative, ℓ is at most −A times this.
loss_fn.token_level_loss:
  type: flag
  default: true
  help: Averages the loss over all tokens of the optimizer batch. If false, it is averaged within
    each sample and then over samples. Micro-batches do not affect either mean.
loss_fn.constant_length:
  type: count
  needs: .token_level_loss is true
  help: Dr. GRPO's normalisation. The sum over tokens is divided by this times the number of samples
    in the loss, so that no length changes a token's weight. The paper uses `max_new_tokens`.
loss_fn.entropy_bonus:
  type: number
  default: 0.0
  help: The weight α of the entropy H, which is that of the whole vocabulary at the sampling
    temperature, without top-k and top-p. It costs a few more passes over the logits.
loss_fn.sequence_level_importance_ratios:
  type: flag
  default: false
  needs: .token_level_loss is false
  ignored_if: *own_loss
  help: GSPO. All tokens of a sample share one ratio, the exponential of its mean of c − o.
loss_fn.force_on_policy_ratio:
  type: flag
  default: false
  refused_if:
    it is on and grpo.passes_per_rollout is above 1: needs one update a rollout, and so one pass
  help: Takes o = sg(c), so that the ratio is exactly 1 and is never clipped.
    `policy.train_global_batch_size` must then be the whole step.
loss_fn.disable_ppo_ratio:
  type: flag
  default: false
  ignored_if: *own_loss
  help: Uses the REINFORCE objective, ℓ = −A·c.
loss_fn.use_cispo:
  type: flag
  default: false
  excludes:
    [.ratio_clip_c, .sequence_level_importance_ratios, .force_on_policy_ratio, .disable_ppo_ratio]
  needs: .token_level_loss is true
  ignored_if: *own_loss
  help: Uses CISPO's objective, ℓ = −A·sg(r̄)·c, in which clipped tokens still have a gradient.
loss_fn.reference_policy_kl_penalty:
  type: nonnegative
  default: 0.01
  help: The weight β of the KL penalty towards the reference model. With 0, no reference model is
    kept, which saves 2 bytes a parameter and a forward pass.
loss_fn.reference_policy_kl_type:
  type: k1|k2|k3
  default: k3
  help: The KL estimator k(d), where d = q − c. `k1` is −d, `k2` is d² / 2, and `k3` is
    exp(d) − 1 − d.
loss_fn.kl_input_clamp_value:
  type: positive|null
  default: 20.0
  help: Clamps d to plus or minus this before the estimator. Null clamps nothing.
loss_fn.kl_output_clamp_value:
  type: positive|null
  default: 10.0
  help: Clamps each token's KL term to plus or minus this. Null clamps nothing.
loss_fn.use_on_policy_kl_approximation:
  type: flag
  default: false
  help: Weights k(d) by exp(c − g). Otherwise the weight is exp(c − sg(c)), which equals 1 but has
    a gradient.
loss_fn.use_kl_in_reward:
  type: flag
  default: false
  refused_if:
    ? it is on and .reference_policy_kl_penalty is above 0 and grpo.adv_estimator.name is not
      reinforce_plus_plus
    : "needs grpo.adv_estimator.name: reinforce_plus_plus, or the KL penalty applies nowhere"
  help: Moves the KL penalty out of the loss. Reinforce++ subtracts β · k(q − o) from each token's
    reward instead.
loss_fn.use_importance_sampling_correction:
  type: flag
  default: false
  if_unset: true with a lag, quantised rollouts or truncated importance sampling, and else false
  help: Weights each token by w = exp(o − g), which corrects for samples that came from older or
    quantised weights. Under GSPO, w is the exponential of the sample's sum of o − g. A weight that
    is not finite becomes 0.
loss_fn.truncated_importance_sampling_type:
  type: tis|icepop|seq-mask-tis
  needs: [.use_importance_sampling_correction is true, .truncated_importance_sampling_ratio is set]
  refused_if:
    it is icepop or seq-mask-tis and .truncated_importance_sampling_ratio_min is null:
      ${it} needs loss_fn.truncated_importance_sampling_ratio_min
    it is seq-mask-tis and .sequence_level_importance_ratios is on:
      seq-mask-tis excludes loss_fn.sequence_level_importance_ratios
  help: How extreme importance weights are handled. `tis` clamps w to the bounds below, and `icepop`
    zeroes a w outside them. `seq-mask-tis` zeroes a whole sample whose exp(mean(o − g)) is outside.
loss_fn.truncated_importance_sampling_ratio:
  type: positive
  ignored_if: .truncated_importance_sampling_type is null
  help: The upper bound on importance weights.
loss_fn.truncated_importance_sampling_ratio_min:
  type: nonnegative
  if_unset: 0 for `tis`
  ignored_if: .truncated_importance_sampling_type is null
  at_most: .truncated_importance_sampling_ratio
  help: The lower bound on importance weights.
