defaults: parents/digits.yaml
policy:
  expert_parallel_size: 2
  generation:
    quantisation: {format: mxfp8}
grpo: {max_num_steps: 10}
loss_fn: {use_importance_sampling_correction: true}
gates:
  gap: null
  refit_time: min(data["timing/train/prepare_for_generation/total"]) > 0
  transfer_time: min(data["timing/train/prepare_for_generation/transfer_and_update_weights"]) > 0
  max_kl: max(data["train/gen_kl_error"]) < 0.15
  # Step 1 shows what quantisation alone costs. Weights that are a step old cost several times that.
  steady_kl: max(data["train/gen_kl_error"]) < 3 * data["train/gen_kl_error"]["1"]
  median_mpe: median(data["train/token_mult_prob_error"]) < 1.5
  last_mpe: data["train/token_mult_prob_error"]["${grpo.max_num_steps}"] < 2.0
  reward: max(data["train/reward"]) > 0
