title: Asynchronous training
intro: |
  With a lag, the sampler runs ahead of the trainer on older weights, and importance sampling
  corrects for their age. This saves time only if the sampler has ranks of its own. Which weights
  sample a step then depends on timing, so two runs can differ.

  ```yaml
  cluster: {gpus_per_node: 2}
  policy:
    generation:
      colocated: {enabled: false, resources: {gpus_per_node: 1}}
  grpo:
    async_grpo: {enabled: true, max_trajectory_age_steps: 1}
  ```
---
grpo.async_grpo:
  ignored_if: grpo.async_grpo is not enabled
  help: Samples whole steps ahead of training, one after another.
grpo.async_grpo.enabled:
  type: flag|null
  default: false
  null_is_default: true
  to_engine: false
  refused_if:
    it is on and single_controller:
      excludes the single controller; set it to false, or async_rl to null
  needs:
    loss_fn.use_importance_sampling_correction is true: >-
      trains on the samples of older weights, so it needs
      loss_fn.use_importance_sampling_correction: true
  help: Turns asynchronous GRPO on.
grpo.async_grpo.max_trajectory_age_steps:
  type: count
  default: 1
  help: The lag, which is how many steps old the weights that produced a sample may be.
grpo.async_grpo.in_flight_weight_updates:
  type: flag|null
  default: false
  ignored_if:
    policy.generation.colocated.enabled is not false:
      a colocated sampler finishes its rollout before training starts
  help: Lets new weights reach the sampler between two tokens, instead of after the rollout. Each
    token keeps the logprob that it was drawn with.
grpo.async_grpo.recompute_kv_cache_after_weight_updates:
  type: flag|null
  default: false
  ignored_if: no updates_in_flight
  help: After weights change in flight, recomputes the KV cache and recurrent state of unfinished
    samples. Otherwise they keep those of the old weights.

async_rl:
  unread_if: no single_controller
  help: >
    NeMo RL's single controller, which is on if the recipe has this section and
    `data_plane.enabled`. It schedules single groups instead of whole steps, so the trainer
    accumulates gradients while the rest of its step is still being sampled. Each step makes one
    update, so `policy.train_global_batch_size` must be the whole step.
async_rl.sampler.name:
  type: in_order|weight_fifo|windowed|ready_first|custom
  default: in_order
  help: Which groups a step trains on. `in_order` waits for the prompts drawn for that step, and
    `weight_fifo` takes the groups of the oldest weights first. `windowed` takes any finished groups
    and drops those that are too old, while `ready_first` trains on late ones however old they are.
async_rl.sampler.max_lookahead_versions:
  type: layers
  default: 1
  ignored_if:
    .name is not in_order: &unused the ${async_rl.sampler.name} sampler has no use for it
  help: The lag of `in_order`, in steps. 0 is synchronous, and repeatable to the bit.
async_rl.sampler.max_staleness_versions:
  type: layers
  default: 1
  ignored_if: {.name is in_order: *unused}
  help: The lag of the other samplers, in steps.
async_rl.sampler.sample_freshest_first:
  type: flag
  default: false
  ignored_if: {.name is not windowed: *unused}
  help: Takes the newest groups first, instead of the oldest.
async_rl.sampler.evict_stale_samples:
  ignored_if: {async_rl.sampler.name is not ready_first: *unused}
async_rl.min_groups_for_streaming_train:
  type: count
  default: ${grpo.num_prompts_per_step}
  may_change: true
  ignored_if:
    grpo.use_dynamic_sampling is on: &whole dynamic sampling and Reinforce++ wait for the whole step
    grpo.adv_estimator.name is reinforce_plus_plus: *whole
  refused_if:
    it is above grpo.num_prompts_per_step:
      must be at most grpo.num_prompts_per_step, ${grpo.num_prompts_per_step}
  help: Training starts once this many groups are ready, and gives the whole step's gradient within
    rounding. With a load-balancing loss it waits for the whole step.
async_rl.max_inflight_prompts:
  type: count
  default: ${grpo.num_prompts_per_step}
  may_change: true
  help: Groups that are being sampled or scored at once.
async_rl.max_buffered_rollouts:
  type: count
  if_unset: the largest of (lag + 1) × a step's prompts, `max_inflight_prompts` and 64
  may_change: true
  refused_if:
    it is below grpo.num_prompts_per_step:
      must be at least grpo.num_prompts_per_step, ${grpo.num_prompts_per_step}, to fill a step
  help: Groups that are in flight or waiting for the trainer.
async_rl.recompute_kv_cache_after_weight_updates:
  type: flag|null
  default: false
  may_change: true  # The identity holds it under grpo.async_grpo.
  on_resume: must not change
  ignored_if: no updates_in_flight
  help: As in `grpo.async_grpo`. Weights change in flight if the sampler has ranks of its own, and
    has a lag or is `windowed`.
async_rl.rollout_failure.native.env_timeout_s:
  type: positive
  may_change: true
  help: The `timeout_s` of the environments that set none, other than NeMo Gym.
async_rl.rollout_failure.nemo_gym.rollout_timeout_s:
  type: positive
  may_change: true
  help: Stands in for `env.nemo_gym.timeout_s` if that is unset.

data_plane:
  may_change: true
  ignored_if: {.enabled is off: the data plane is switched off}
  help: With a data plane, trainers fetch their samples from a store instead of receiving them from
    rank 0. The run ends with the same bits either way. Nothing in it is authenticated or encrypted.
data_plane.enabled:
  type: flag|null
  default: false
  help: Turns the data plane on, with or without the single controller.
data_plane.backend:
  type: simple|mooncake_cpu|nixl
  default: simple
  help: The store. `simple` lives in rank 0's process. `mooncake_cpu` runs over TCP and IPv4, uses
    ports from 15000 to 17000, and needs `pip install 'samestep[mooncake]'` on Linux.
data_plane.global_segment_size:
  type: bytes
  default: 549755813888
  ignored_if:
    .backend is not mooncake_cpu: &not_mooncake the store is not Mooncake
    .mooncake_cpu.global_segment_size is set:
  refused_if: &segment {it is below 16777216: must be at least 16777216 bytes}
  help: Bytes that Mooncake may hold, at least 16 MiB. It is capped at a quarter of rank 0's memory,
    and only the part in use takes memory.
data_plane.local_buffer_size:
  type: bytes
  default: 68719476736
  ignored_if:
    .backend is not mooncake_cpu: *not_mooncake
    .mooncake_cpu.local_buffer_size is set:
  refused_if: &buffer {it is below 2097152: must be at least 2097152 bytes}  # For one piece.
  help: Bytes in each Mooncake client's buffer, at least 2 MiB. It is capped at 64 MiB.
data_plane.master_address:
  type: address
  if_unset: rank 0 starts a master
  ignored_if: {.backend is not mooncake_cpu: *not_mooncake}
  help: The address of a running Mooncake master, which several runs may share.
data_plane.metadata_server:
  type: text
  ignored_if:
    .backend is not mooncake_cpu: *not_mooncake
    .master_address is null: without data_plane.master_address, the run starts its own master
  help: That master's metadata server, such as `http://host:8080/metadata`. Without one, clients
    contact each other directly.
data_plane.mooncake_cpu: {ignored_if: {data_plane.backend is not mooncake_cpu: *not_mooncake}}
data_plane.mooncake_cpu.global_segment_size:
  type: bytes
  refused_if: *segment
  help: The same as `data_plane.global_segment_size`, where NeMo RL's later recipes keep it.
data_plane.mooncake_cpu.local_buffer_size:
  type: bytes
  refused_if: *buffer
  help: The same as `data_plane.local_buffer_size`, where NeMo RL's later recipes keep it.
