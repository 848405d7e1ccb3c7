title: Devices and parallelism
intro: |
  A run has `cluster.gpus_per_node` × `cluster.num_nodes` ranks, each a process with one GPU or a
  share of the CPU. Ranks that the sizes below leave over are data-parallel. A checkpoint resumes
  under any layout. See [Several GPUs](../gpus.md) and [Slurm](../slurm.md).

  ```yaml
  cluster: {gpus_per_node: 8}
  policy: {tensor_parallel_size: 2, expert_parallel_size: 4}
  ```

  The product of the tensor, pipeline and context sizes must divide the ranks. The product of the
  expert and expert-tensor sizes must divide the ranks of one pipeline stage.
---
policy.tensor_parallel_size:
  <<: &size {type: count, if_unset: 1, may_change: true, to_engine: false, one_when_unset: true}
  help: Ranks that split each layer's heads and widths, and the vocabulary. It may be at most the
    number of Mamba groups or DeltaNet key heads, and at most the number of key-value heads or a multiple of that. It
    changes logprobs by rounding, but alike in sampler and trainer.
policy.pipeline_parallel_size:
  <<: *size
  help: Pipeline stages over which the trainer's layers are spread. Each needs at least one layer.
policy.num_layers_in_{first,last}_pipeline_stage:
  type: count
  if_unset: an even share
  <<: &layout {may_change: true, to_engine: false}
  help: Layers in that stage, if there are several stages.
policy.expert_parallel_size:
  <<: *size
  help: Ranks over which each layer's experts are spread. It must divide the number of experts.
policy.expert_tensor_parallel_size:
  type: count
  if_unset: the tensor size if the expert size is 1, and else 1
  <<: *layout
  help: Ranks that split each expert's width. It must divide the tensor size.
policy.context_parallel_size:
  <<: *size
  help: Ranks that split each micro-batch's tokens, for sequences that are too long for one. It
    changes no logprob. Ranks beyond the number of heads are idle during attention.
policy.sequence_parallel:
  type: flag
  if_unset: true
  <<: *layout
  help: Has the trainer's tensor ranks split the tokens between layers, which saves memory and
    changes no logprob.
policy.shard_weights:
  type: flag
  if_unset: true if `policy.dtensor_cfg` or `policy.automodel_cfg` is enabled
  <<: *layout
  help: Keeps one copy of the trainer's and the reference's weights in each domain, as FSDP does, and
    gathers each layer when it runs. The sampler then has its own weights, which it gives up during
    training. It changes no result.
policy.offload:
  type: flag
  if_unset: true if weights, gradients and optimizer state take over two fifths of a GPU
  <<: *layout
  help: Keeps on a GPU only what the current phase uses. The optimizer's state, the reference and a
    colocated trainer's weights wait in the host's pinned memory. It changes no result.
policy.defer_grad_sync:
  type: flag
  if_unset: false
  <<: *layout
  help: Gradients always cross between domains once an update. This has them summed within a domain
    once an update too, instead of in every micro-batch. It suits GPUs without NVLink, and costs 4
    bytes for each weight that a rank holds.
policy.moe_dispatcher:
  type: alltoall|hybridep
  if_unset: alltoall, or hybridep if only that is predicted to fit in memory under any routing
  <<: *layout
  help: How tokens reach experts on other ranks, in both trainer and sampler. `alltoall` sends a
    token once for each expert. `hybridep` sends it once to each NVLink domain, in messages whose size
    does not depend on the routing, so the host never waits for it. Both give the same bits.
policy.generation.{tensor,expert}_parallel_size:
  type: count
  if_unset: the trainer's, or 1 if the sampler's own ranks cannot hold that
  <<: *layout
  help: The sampler's own size. The sampler has no pipeline. If it is colocated, unquantised and laid
    out like the trainer, the two share one copy of the weights. With another tensor size they still
    agree to the bit, if the smaller is a power of two that divides the larger. `samestep plan` says
    when they will not.

cluster:
  may_change: true
  help: The hardware that the run uses.
cluster.device:
  type: auto|cpu|cuda
  default: auto
  help: Where the model runs. `auto` takes CUDA if Samestep was built with it, the precision is
    BF16, each rank has a GPU and `SAMESTEP_KERNELS` is unset.
cluster.gpus_per_node:
  type: count
  default: 1
  help: Ranks on each node, on CPUs too. On one node, Samestep starts them itself.
cluster.num_nodes:
  type: count
  default: 1
  help: Nodes in the run. With several, start the ranks with torchrun or srun.
cluster.timeout_s:
  type: positive
  default: 120.0
  help: The run ends within this many seconds of losing a rank, which counts as lost after 0.7 of
    this time without a heartbeat. A rollout or a save may take any time. Ranks have this long to
    join, and at least a minute.
cluster.memory_per_rank_gib:
  type: positive
  if_unset: this machine's
  help: A GPU's memory, or a rank's share of its host's, with which `samestep plan` and the check
    before training compare the predicted peak. If it is set, a new run must fit even with every
    sample at its longest.
cluster.hardware:
  help: What one rank sustains, from which `samestep plan` predicts a step's time. On CUDA the
    defaults are estimates for an H100 with NVLink and a 400 Gbit/s link. On a CPU there is a
    prediction only if the first two are set.
cluster.hardware.tflops:
  {type: positive, if_unset: 500, help: Of large products.}
cluster.hardware.memory_gb_s:
  {type: positive, if_unset: 2400, help: The memory's bandwidth.}
cluster.hardware.link_gb_s:
  {type: positive, if_unset: "300, or on a CPU 1", help: To ranks of the same domain.}
cluster.hardware.network_gb_s:
  {type: positive, if_unset: "40, or on a CPU 1", help: To ranks of other domains.}
cluster.hardware.host_gb_s:
  {type: positive, if_unset: 25, help: Between a GPU and its host.}
cluster.hardware.call_us:
  {type: positive, if_unset: "20, or on a CPU 300", help: The microseconds of an empty collective.}
cluster.check_memory:
  type: flag
  default: true
  help: Refuses to train if the predicted memory is more than 15% above what there is. If false,
    Samestep only warns.

policy.generation.colocated:
  <<: *layout
  help: Which ranks sample. Placement alone changes no sample.
policy.generation.colocated.enabled:
  type: flag|null
  default: true
  help: Every rank both samples and trains. If false, the last ranks only sample and the others only
    train, and each layout must fit its own ranks.
policy.generation.colocated.resources:
  unread_if: {policy.generation.colocated.enabled is not false: sampling is colocated}
policy.generation.colocated.resources.gpus_per_node:
  type: count
  refused_if:
    cluster.num_nodes is above 1 and it is not null or cluster.gpus_per_node:
      is ${it}, but on several nodes the sampler takes whole ones; set it to
      cluster.gpus_per_node, ${cluster.gpus_per_node}, or null
  help: On one node, the number of ranks that sample. On several, the sampler takes whole nodes.
policy.generation.colocated.resources.num_nodes:
  type: count
  refused_if:
    it is above 1 and cluster.num_nodes is 1: is ${it}, but cluster.num_nodes is 1; set it to 1 or null
  help: On several nodes, the number of nodes that sample.

policy.hybridep:
  <<: *layout
  help: >
    The topology for the `hybridep` dispatcher, read only if experts are spread over ranks. Each
    value comes from the first of these that has it: the key here, Megatron's key, the variable in
    `policy.megatron_cfg.env_vars`, the variable in the environment, the preset, the default.
policy.hybridep.preset:
  type: h100|b200|gb200
  help: The hardware. `h100` and `b200` have domains of 8 ranks without MNNVL, and `gb200` has a
    domain size of 72 with MNNVL.
policy.hybridep.ranks_per_domain:
  type: count
  if_unset: the most that fits, up to 64
  help: Ranks of an expert group in one NVLink domain (`NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN`).
    It must divide the expert size and be at most 72. Multiplied by the expert-tensor size, it must
    fit `domain_size` and, on several nodes without MNNVL, divide `cluster.gpus_per_node`.
policy.hybridep.domain_size:
  type: count
  if_unset: 72 with MNNVL, and else one node
  help: GPUs that NVLink joins (`NVLINK_DOMAIN_SIZE`).
policy.hybridep.mnnvl:
  type: flag
  if_unset: true if the expert size is above 4
  help: Whether an NVLink domain may span nodes (`USE_MNNVL`).
policy.hybridep.chunk_tokens:
  type: count
  if_unset: 32,768 divided by the expert size
  help: The most tokens of a rank in one message, up to 65,536. Smaller chunks take less memory and
    more calls.
policy.hybridep.prepad:
  type: flag
  help: Either value is satisfied, since ranks always agree on a padded length before a pass.
