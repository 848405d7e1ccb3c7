# Each row's recipe is recipes/matrix/<row>.yaml, at real size. `family` is that of its generated
# model, which it has at tiny size, and with `generated` at real size too.
rows:
  colocated: &sums {family: qwen2, task: sums}
  non_colocated: *sums
  colocated_reshard: *sums
  topp_topk: {<<: *sums, lanes: [fast]}
  multiturn: {family: qwen2, task: 2x2 puzzle}
  colocated_gym: &gym {family: qwen3, task: weather tool}
  non_colocated_gym: *gym
  non_colocated_async_gym: &fast_gym {<<: *gym, lanes: [fast]}
  colocated_reshard_async_gym: *fast_gym
  gym_single_controller: *fast_gym
  single_controller_sync: &digits {family: qwen2, generated: true, task: last digit, lanes: [nightly]}
  long_horizon: &long {<<: *digits, family: llama}
  long_horizon_mooncake: {<<: *long, same_weights_as: long_horizon}
  nano_async_gym: &nano {family: nemotron_h, generated: true, task: one-word tool call, lanes: [nightly]}
  nano_reshard_async_gym: *nano
  nano_async_gym_quick: &quick {<<: *nano, lanes: [quick]}
  nano_reshard_async_gym_quick: *quick
  nano_mxfp8_rollouts: {<<: *digits, family: nemotron_h}
  moe_alltoall: &moe {<<: *digits, family: qwen3_moe}
  moe_hybridep: {<<: *moe, keeps_up_with: moe_alltoall}
  moe_alltoall_1024: {<<: *moe, keeps_up_with: moe_alltoall}
  moe_hybridep_1024: {<<: *moe, keeps_up_with: moe_alltoall_1024}

# The overrides of the tiny size. Gates on learning, and on later steps, are dropped.
tiny:
  - "grpo={max_num_steps: 3, num_prompts_per_step: 4, num_generations_per_prompt: 32}"
  - "policy={lr: 2e-4, generation: {max_new_tokens: 6}}"
  - "gates={accuracy: null, reward: null, last_reward: null, flat_memory: null}"
