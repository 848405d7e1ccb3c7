title: Steps, advantages and validation
intro: |
  A step samples a group of replies for each of its prompts and scores them. It then scales and
  shapes the rewards, computes advantages within each group, and updates the policy. A sample that
  its environment could not score is left out of its group, and never counts as a reward of 0.
---
grpo.num_prompts_per_step:
  type: count
  default: 32
  help: Prompts in one step. An epoch's incomplete last batch is dropped.
grpo.num_generations_per_prompt:
  type: count
  default: 16
  help: Replies sampled for each prompt, which is the group size.
grpo.passes_per_rollout:
  type: count
  default: 1
  refused_if: {it is above 1 and single_controller: async_rl makes one update a step; set it to 1}
  help: How many times a step trains on its samples, in the same order, as PPO's epochs and TRL's
    `num_iterations` do. Every update but the first is off-policy, and clipping then takes effect.
grpo.max_num_steps:
  type: natural|null
  default: 1000000
  if_unset: no limit
  may_change: true
  help: The run ends after this many steps. Null means no limit.
grpo.max_num_epochs:
  type: count|null
  default: 1
  if_unset: 1, or no limit if `grpo.max_num_steps` is set
  may_change: true
  help: The run ends after this many passes over the training data. Null means no limit.
grpo.seed:
  type: natural
  default: 42
  help: Seeds the order of the data, sampling, and the initialisation of LoRA adapters.
grpo.max_rollout_turns:
  type: count
  if_unset: 10 for an agent, and `max_moves` for the sliding puzzle
  one_when_unset: true
  help: The most turns that the policy takes in an episode of `env.agent` or the sliding puzzle. An
    episode that reaches the limit keeps its reward. Other environments ignore this key.
grpo.normalize_rewards:
  type: flag
  default: true
  to_engine: false
  ignored_if: grpo.adv_estimator.function is set
  overridden_by: grpo.adv_estimator.normalize_rewards
  help: >
    Divides each advantage by s + max(range · (1 − 2s/g), 10⁻⁶), where s is the standard deviation of
    the rewards in its baseline, and g and range are the standard deviation and range of the whole
    group's. Unlike NeMo RL's s + 10⁻⁶, this keeps advantages below 2√n in a group of n when the
    other samples nearly tie. Rewards of 0 and 1 give NeMo RL's values.
grpo.use_leave_one_out_baseline:
  type: flag
  default: true
  to_engine: false
  ignored_if: grpo.adv_estimator.function is set
  overridden_by: grpo.adv_estimator.use_leave_one_out_baseline
  help: An advantage is a sample's reward less its group's mean. With this key, that mean and the
    standard deviation leave out the sample itself. Two rows never share a baseline, even if their
    prompts are equal.
grpo.advantage_clip_low:
  type: number
  at_most: .advantage_clip_high
  help: A lower bound on advantages, applied last.
grpo.advantage_clip_high:
  type: number
  help: An upper bound on advantages, applied last.
grpo.overlong_filtering:
  type: flag
  default: false
  help: Masks samples that a length limit cut short out of the loss. They still count in their
    group's baseline.
grpo.seq_logprob_error_threshold:
  type: positive
  help: Masks a sample out of the loss if its mean of exp(|trainer logprob − sampler logprob|) is
    above this. It still counts in its group's baseline.
grpo.use_dynamic_sampling:
  type: flag
  default: false
  refused_if:
    it is on and .num_generations_per_prompt is below 2:
      needs grpo.num_generations_per_prompt of at least 2, or no group's rewards can differ
  help: Drops groups whose scores are all equal after scaling, since they give no gradient, and
    samples more prompts until the step is full, as in DAPO. `dropped.jsonl` lists the dropped rows.
grpo.batch_multiplier:
  type: positive
  default: 1.0
  ignored_if: .use_dynamic_sampling is off
  help: Dynamic sampling draws this many times a step's prompts at once.
grpo.dynamic_sampling_max_gen_batches:
  type: count
  default: 10
  may_change: true
  ignored_if: .use_dynamic_sampling is off
  help: The run fails if dynamic sampling needs more draws than this to fill a step.
grpo.skip_reference_policy_logprobs_calculation:
  type: flag
  may_change: true
  to_engine: false
  needs: loss_fn.reference_policy_kl_penalty is 0
  help: Accepted for NeMo RL's recipes. Without a KL penalty the reference model is never loaded.
grpo.val_period:
  type: period
  default: 10
  <<: &when_to_validate {may_change: true, ignored_if: no validation}
  help: Validates every this many steps. 0 and -1 turn periodic validation off. Validation never
    changes what is trained.
grpo.val_start_at:
  type: limit
  default: -1
  <<: *when_to_validate
  help: Periodic validation starts at this step.
grpo.val_at_start:
  type: flag
  default: false
  <<: *when_to_validate
  help: Validates before the first step, and logs that as step 0.
grpo.val_at_end:
  type: flag
  default: false
  <<: *when_to_validate
  help: Validates after the last step.
grpo.max_val_samples:
  type: count|null
  default: 256
  ignored_if: {no validation: null, gym: "with NeMo Gym, every row is used"}
  help: Validation and `samestep eval` use the first this many prompts, or all of them for null. The
    default becomes null if the recipe asks for more than 256 validation rows, or repeats them.
grpo.val_num_generations_per_prompt:
  type: count
  default: 1
  ignored_if: no validation
  help: Replies sampled for each validation prompt.
grpo.stop_at_validation_metric:
  type: accuracy|pass_k|avg_length|function_reward
  <<: *when_to_validate
  needs: .stop_at_validation_threshold is set
  help: Ends the run early once this validation metric reaches the threshold. `accuracy` is the mean
    score, and `reward/<function>` is the mean of one reward function.
grpo.stop_at_validation_threshold:
  type: number
  <<: *when_to_validate
  help: The value of `grpo.stop_at_validation_metric` at which the run ends.

grpo.adv_estimator:
  help: How rewards become advantages.
grpo.adv_estimator.function:
  type: text
  to_engine: false
  help: Your own estimator, as `file.py:function` or `module:function`, which turns a group's tensor
    of rewards into its advantages. See [Algorithms](../algorithms.md#your-own-advantage).
grpo.adv_estimator.name:
  type: grpo|reinforce_plus_plus|gdpo|opd
  default: grpo
  ignored_if: &own_estimator grpo.adv_estimator.function is set
  refused_if:
    it is gdpo and grpo.reward_scaling is enabled: &raw_scores
      gdpo reads each function's own scores; disable reward_scaling and reward_shaping
    it is gdpo and grpo.reward_shaping is enabled: *raw_scores
  help: With `grpo`, a sample is compared with its own group. `reinforce_plus_plus` gives each token
    its sample's reward, and whitens those values over all the step's tokens. `gdpo` takes GRPO's
    advantage for each reward function apart, and standardises their weighted sum over the step's
    samples. With `opd`, a token's advantage is its logprob under the `teacher` less the policy's.
grpo.adv_estimator.reward_weights:
  type: numbers
  if_unset: the environment's `reward_weights`
  ignored_if: .name is not gdpo
  help: GDPO's weights, for the reward functions in the alphabetical order of their names.
grpo.adv_estimator.normalize_rewards:
  type: flag
  default: ${grpo.normalize_rewards}
  ignored_if: *own_estimator
  help: The same as `grpo.normalize_rewards`.
grpo.adv_estimator.use_leave_one_out_baseline:
  type: flag
  default: ${grpo.use_leave_one_out_baseline}
  ignored_if: *own_estimator
  help: The same as `grpo.use_leave_one_out_baseline`.
grpo.adv_estimator.minus_baseline:
  type: flag
  default: true
  help: Makes Reinforce++ subtract the group's mean reward before whitening.

grpo.reward_scaling:
  always_check_spelling: true
  ignored_if: grpo.reward_scaling is not enabled
  help: Clamps each score to the source range, and maps that linearly onto the target range.
grpo.reward_scaling.enabled: {type: flag, default: false, help: Turns reward scaling on.}
grpo.reward_scaling.source_min:
  type: number
  default: 0.0
  refused_if: {it is not below .source_max: must be below source_max}
  help: The lowest score.
grpo.reward_scaling.source_max: {type: number, default: 1.0, help: The highest score.}
grpo.reward_scaling.target_min: {type: number, default: 0.0, help: The lowest score's reward.}
grpo.reward_scaling.target_max: {type: number, default: 1.0, help: The highest score's reward.}

grpo.reward_shaping:
  always_check_spelling: true
  ignored_if: grpo.reward_shaping is not enabled
  help: DAPO's penalty for long replies, applied after scaling. A first turn of n tokens loses
    `overlong_buffer_penalty` · max(0, n − (`max_response_length` − B)) / B, where B is
    `overlong_buffer_length`.
grpo.reward_shaping.enabled: {type: flag, default: false, help: Turns reward shaping on.}
grpo.reward_shaping.max_response_length:
  type: count
  default: ${policy.max_total_sequence_length}
  if_unset: the longest reply that can be sampled
  ignored_if: &by_truncation
    .stop_properly_penalty_coef is set: stop_properly_penalty_coef is set, and wins
  help: The length at which a reply gets the full penalty.
grpo.reward_shaping.overlong_buffer_length:
  type: count
  default: 128
  if_unset: 128, or a quarter of a `max_response_length` of 128 or less
  ignored_if: *by_truncation
  help: The number of tokens before `max_response_length` over which the penalty rises.
grpo.reward_shaping.overlong_buffer_penalty:
  type: nonnegative
  default: 1.0
  ignored_if: *by_truncation
  help: The penalty at `max_response_length`.
grpo.reward_shaping.stop_properly_penalty_coef:
  type: fraction
  help: Multiplies the reward of a truncated sample by this, instead of penalising by length.
