title: NeMo RL's backends
intro: |
  Samestep has one trainer and one sampler, but reads the sections of NeMo RL's backends so that its
  recipes run unchanged. It reads the trainer section that is enabled, and the sampler section that
  `policy.generation.backend` names. The others are ignored. See [Migrating](../migrating.md).
---
policy.{dtensor,automodel,megatron}_cfg.enabled:
  type: flag
  if_unset: "`policy.dtensor_cfg` is read"
  may_change: true
  help: Chooses the trainer section to read. At most one may be enabled.
policy.generation.backend:
  type: text|null
  default: vllm
  may_change: true
  to_engine: false
  help: Chooses the sampler section to read, with `vllm`, `megatron`, `sglang`, `trtllm` or
    `dynamo`. Samestep always uses its own sampler.
# The trainers come first, since variables.py lets the first map win.
policy.{dtensor_cfg,automodel_cfg,megatron_cfg,generation.mcore_generation_config,generation.vllm_cfg}.env_vars:
  type: map
  may_change: true
  on_resume: only secrets and libraries' variables, such as `NCCL_*`, may change
  help: >
    Environment variables for every rank, reward worker and service of the run. The trainer's and
    the sampler's must agree, except that the trainer's `PYTORCH_CUDA_ALLOC_CONF` wins. A launcher's
    variables, such as `RANK`, are refused, and so is a new value for one that has been read already:
    `LD_*`, `PYTHON*` and `MALLOC_*`, and those of torch, CUDA or the hub client if your program used
    them before `samestep.train`.
policy.{dtensor,automodel,megatron}_cfg.defer_fp32_logits:
  type: flag
  may_change: true
  help: Either value is satisfied, since logits only ever exist one chunk at a time.

policy.dtensor_cfg:
  <<: &backend {may_change: true, to_engine: false}
  ignored_if:
    .enabled is false: &no_dtensor policy.dtensor_cfg is not enabled
    policy.automodel_cfg is enabled: *no_dtensor
    policy.megatron_cfg is enabled: *no_dtensor
policy.automodel_cfg: {<<: *backend, ignored_if: policy.automodel_cfg is not enabled}
policy.{dtensor,automodel,megatron}_cfg.activation_checkpointing:
  {spells: policy.activation_checkpointing, may_change: true}
policy.{dtensor,automodel}_cfg.tensor_parallel_size:
  {spells: policy.tensor_parallel_size, one_when_unset: true}
policy.{dtensor,automodel}_cfg.expert_parallel_size:
  {spells: policy.expert_parallel_size, one_when_unset: true}
policy.{dtensor,automodel,megatron}_cfg.context_parallel_size:
  {spells: policy.context_parallel_size, <<: &size {one_when_unset: true, may_change: true}}
policy.{dtensor,automodel,megatron}_cfg.sequence_parallel:
  {spells: policy.sequence_parallel, may_change: true}
policy.{dtensor,automodel}_cfg.cpu_offload: &offload
  {feeds: policy.offload, type: flag, may_change: true, help: True turns it on. False leaves it unset.}
policy.offload_optimizer_for_logprob: {<<: *offload, to_engine: false}
policy.{dtensor,automodel}_cfg.dp_replicate_size: {one_when_unset: true}
policy.{dtensor,automodel}_cfg.defer_fsdp_grad_sync: {spells: policy.defer_grad_sync}

policy.optimizer:
  to_engine: false
  ignored_if: {policy.megatron_cfg is enabled: policy.megatron_cfg has its own optimizer}
policy.optimizer.name:
  type: torch.optim.AdamW|transformer_engine.pytorch.optimizers.fused_adam.FusedAdam
  default: torch.optim.AdamW
  may_change: true
  help: The optimizer's class. Both run as AdamW.
policy.optimizer.kwargs.lr: {spells: policy.lr, default: 5.0e-6}
policy.optimizer.kwargs.weight_decay: {spells: policy.weight_decay, default: 0.01}
policy.optimizer.kwargs.betas: {spells: policy.adam_betas, default: [0.9, 0.999]}
policy.optimizer.kwargs.eps: {spells: policy.adam_eps, default: 1.0e-8}

policy.megatron_cfg: {to_engine: false, ignored_if: policy.megatron_cfg is not enabled}
policy.megatron_cfg.tensor_model_parallel_size: {spells: policy.tensor_parallel_size, <<: *size}
policy.megatron_cfg.pipeline_model_parallel_size: {spells: policy.pipeline_parallel_size, <<: *size}
policy.megatron_cfg.expert_model_parallel_size: {spells: policy.expert_parallel_size, <<: *size}
policy.megatron_cfg.expert_tensor_parallel_size:
  {spells: policy.expert_tensor_parallel_size, <<: *size}
policy.megatron_cfg.distributed_data_parallel_config.use_{custom,megatron}_fsdp:
  {spells: policy.shard_weights, may_change: true}
policy.megatron_cfg.num_layers_in_first_pipeline_stage:
  {spells: policy.num_layers_in_first_pipeline_stage, may_change: true}
policy.megatron_cfg.num_layers_in_last_pipeline_stage:
  {spells: policy.num_layers_in_last_pipeline_stage, may_change: true}
policy.megatron_cfg.freeze_moe_router: {spells: policy.freeze_moe_router, default: true}
policy.megatron_cfg.moe_router_load_balancing_type:
  spells: policy.moe_router_load_balancing_type
  type: none|aux_loss|global_aux_loss|seq_aux_loss|null
  default: none
  null_is_default: true
policy.megatron_cfg.moe_aux_loss_coeff: {spells: policy.moe_aux_loss_coeff}
policy.megatron_cfg.moe_router_bias_update_rate:
  spells: policy.moe_router_bias_update_rate
  type: nonnegative|null
  default: 0.0
  null_is_default: true
policy.megatron_cfg.moe_router_enable_expert_bias:
  type: flag
  may_change: true
  help: The model decides whether its routers have a bias. False is refused for a model that has one.
policy.megatron_cfg.moe_token_dispatcher_type:
  spells: policy.moe_dispatcher
  type: alltoall|allgather|flex
  may_change: true
  help: Everything but `flex` with the `hybridep` backend runs as if `policy.moe_dispatcher` were
    unset.
policy.megatron_cfg.moe_flex_dispatcher_backend:
  {spells: policy.moe_dispatcher, type: deepep|hybridep, may_change: true}
policy.megatron_cfg.hybridep_num_ranks_per_nvlink_domain:
  {spells: policy.hybridep.ranks_per_domain, may_change: true}
policy.megatron_cfg.hybridep_use_mnnvl: {spells: policy.hybridep.mnnvl, may_change: true}
policy.megatron_cfg.moe_hybridep_prepad_packed_inputs:
  {spells: policy.hybridep.prepad, may_change: true}
policy.megatron_cfg.first_last_layers_bf16:  # Megatron's sampler would inherit it.
  refused_if:
    it is on and policy.generation.mcore_generation_config.fp8_cfg is enabled: is not read; set it
      to false, and use policy.generation.quantisation.first_layers_in_bf16 and its like

policy.megatron_cfg.optimizer.optimizer: {type: adam, default: adam, help: Only Adam(W) is supported.}
policy.megatron_cfg.optimizer.optimizer_cpu_offload: *offload
policy.megatron_cfg.optimizer.lr: {spells: policy.lr, default: 5.0e-6}
policy.megatron_cfg.optimizer.min_lr:
  {spells: policy.min_lr, type: nonnegative|null, default: 5.0e-7}
policy.megatron_cfg.optimizer.weight_decay:
  feeds: policy.weight_decay
  default: 0.01
  overridden_by: policy.megatron_cfg.scheduler.start_weight_decay
policy.megatron_cfg.optimizer.adam_beta1: {spells: policy.adam_betas, type: beta, default: 0.9}
policy.megatron_cfg.optimizer.adam_beta2: {spells: policy.adam_betas, type: beta, default: 0.999}
policy.megatron_cfg.optimizer.adam_eps: {spells: policy.adam_eps, default: 1.0e-8}
policy.megatron_cfg.optimizer.clip_grad:
  feeds: policy.max_grad_norm
  type: number|null
  default: ${policy.max_grad_norm}
  help: It wins over Samestep's key.
policy.megatron_cfg.scheduler.lr_decay_style:
  spells: policy.lr_schedule
  type: constant|linear|cosine|inverse-square-root|WSD
  default: constant
policy.megatron_cfg.scheduler.lr_decay_iters:
  spells: policy.decay_steps
  type: count|null
  default: 1000
  help: If `grpo.max_num_steps` is set, the default is that.
policy.megatron_cfg.scheduler.lr_warmup_iters:
  spells: policy.warmup_steps
  default: 13
  help: If the decay is 13 steps or fewer, the default is a tenth of it.
policy.megatron_cfg.scheduler.lr_warmup_init: {spells: policy.warmup_lr, default: 5.0e-7}
policy.megatron_cfg.scheduler.lr_wsd_decay_iters: {spells: policy.cooldown_steps}
policy.megatron_cfg.scheduler.lr_wsd_decay_style:
  {spells: policy.cooldown_shape, default: exponential}
policy.megatron_cfg.scheduler.weight_decay_incr_style:
  {spells: policy.weight_decay_schedule, default: constant}
policy.megatron_cfg.scheduler.start_weight_decay:
  {spells: policy.weight_decay, default: &decay "${policy.megatron_cfg.optimizer.weight_decay}"}
policy.megatron_cfg.scheduler.end_weight_decay: {spells: policy.final_weight_decay, default: *decay}

policy.generation.mcore_generation_config:
  {<<: *backend, ignored_if: policy.generation.backend is not megatron}
policy.generation.{mcore_generation_config,vllm_cfg,vllm_kwargs,trtllm_cfg}.max_model_len:
  &length {feeds: policy.max_total_sequence_length, help: The lower of the two holds.}
policy.generation.mcore_generation_config.block_size_tokens: {spells: policy.generation.page_tokens}
policy.generation.mcore_generation_config.max_tokens: {spells: policy.generation.max_batch_tokens}
policy.generation.mcore_generation_config.max_requests:
  {spells: policy.generation.max_batch_sequences}
policy.generation.mcore_generation_config.tensor_model_parallel_size:
  {spells: policy.generation.tensor_parallel_size, <<: *size}
policy.generation.mcore_generation_config.expert_model_parallel_size:
  {spells: policy.generation.expert_parallel_size, <<: *size}
policy.generation.mcore_generation_config.expert_tensor_parallel_size:
  type: count
  <<: *size
  if_unset: the trainer's if the other sizes are the trainer's, and else by the trainer's rule
  help: Ranks of the sampler that split each expert's width.
policy.generation.mcore_generation_config.{pipeline_model,context}_parallel_size: &replicas
  type: count
  <<: *size
  help: The sampler splits neither layers nor sequences, so these ranks are data-parallel.
policy.generation.mcore_generation_config.parsers:
  type: texts
  ignored_if:
    no parsing:
    policy.generation.http_server.tool_format is set and policy.generation.http_server.reasoning is set:
      the keys of policy.generation.http_server are set, and win
  help: A name such as `qwen3-coder-tool` gives the server's `tool_format`, and any name that ends
    in `-reasoning` turns its `reasoning` on.
policy.generation.mcore_generation_config.kv_cache_management_mode:
  feeds: grpo.async_grpo.recompute_kv_cache_after_weight_updates
  type: persist|offload|recompute
  ignored_if: no updates_in_flight
  help: Only `recompute` turns it on.
policy.generation.mcore_generation_config.fp8_cfg:
  ignored_if:
    - policy.generation.quantisation.format is set
    - policy.generation.mcore_generation_config.fp8_cfg is not enabled
policy.generation.mcore_generation_config.fp8_cfg.enabled:
  feeds: &format policy.generation.quantisation.format
  type: flag|null
  default: false
  ignored_if: policy.generation.quantisation.format is set
  needs:
    policy.precision is bfloat16: &needs_bf16 "quantised rollouts need policy.precision: bfloat16"
    .fp8_recipe is set:
      "needs policy.generation.mcore_generation_config.fp8_cfg.fp8_recipe: mxfp8 or blockwise"
policy.generation.mcore_generation_config.fp8_cfg.fp8_recipe:
  {feeds: *format, type: mxfp8|blockwise, help: "`enabled` needs it. `blockwise` means `fp8`."}
policy.generation.mcore_generation_config.fp8_cfg.fp8: {feeds: *format, type: e4m3}
policy.generation.mcore_generation_config.fp8_cfg.fp8_param:
  type: flag
  help: Either value is satisfied, since it only says when Megatron quantises.

policy.generation.vllm_{cfg,kwargs}:
  <<: *backend
  ignored_if:
    policy.generation.backend is not vllm or dynamo: policy.generation.backend is not vllm
policy.generation.vllm_cfg.tensor_parallel_size:
  {spells: policy.generation.tensor_parallel_size, <<: *size}
policy.generation.vllm_cfg.expert_parallel_size:
  {spells: policy.generation.expert_parallel_size, <<: *size}
policy.generation.vllm_cfg.pipeline_parallel_size: *replicas
policy.generation.vllm_cfg.precision:
  feeds: *format
  type: bfloat16|float32|float16|auto|fp8|null
  default: bfloat16
  ignored_if:
    policy.generation.quantisation.format is set:
    it is not fp8: the sampler has policy.precision unless this is fp8
  refused_if: {it is fp8 and policy.precision is not bfloat16: *needs_bf16}
  help: Only `fp8` has an effect.
policy.generation.vllm_cfg.is_mx:
  feeds: *format
  type: flag
  ignored_if:
    policy.generation.quantisation.format is set:
    .precision is not fp8: rollouts are not quantised
  help: It turns `fp8` into `mxfp8`.
policy.generation.vllm_cfg.quantization_ignored_layer_kws:
  {spells: policy.generation.quantisation.keep_bf16, ignored_if: no quantisation}
policy.generation.vllm_cfg.quantization_ignore_patterns:
  feeds: policy.generation.quantisation.keep_bf16
  ignored_if: no quantisation
  help: These module names add to the list. `*` may stand at either end, or for the layer's number.
policy.generation.vllm_cfg.num_first_layers_in_bf16:
  {spells: policy.generation.quantisation.first_layers_in_bf16, ignored_if: no quantisation}
policy.generation.vllm_cfg.num_last_layers_in_bf16:
  {spells: policy.generation.quantisation.last_layers_in_bf16, ignored_if: no quantisation}
policy.generation.vllm_cfg.pow2_{weight,activation}_scaling_factors:
  refused_if:
    it is on and quantisation: >-
      is not supported; set it to false
      (for powers of two, use policy.generation.quantisation.format: mxfp8)
policy.generation.vllm_kwargs.block_size: {spells: policy.generation.page_tokens}
policy.generation.vllm_kwargs.max_num_batched_tokens: {spells: policy.generation.max_batch_tokens}
policy.generation.vllm_kwargs.max_num_seqs: {spells: policy.generation.max_batch_sequences}
policy.generation.{vllm,trtllm}_kwargs.tokenizer: {repeats: policy.tokenizer.name}
policy.generation.vllm_kwargs.hf_config_path: {repeats: policy.model_name}

policy.generation.vllm_cfg.http_server_serving_chat_kwargs: {unread_if: no parsing}
policy.generation.vllm_cfg.http_server_serving_chat_kwargs.tool_parser: &tool_parser
  feeds: policy.generation.http_server.tool_format
  ignored_if: [no parsing, policy.generation.http_server.tool_format is set]
policy.generation.{vllm_cfg.http_server_serving_chat_kwargs,trtllm_cfg,dynamo_cfg.worker_args}.reasoning_parser:
  feeds: policy.generation.http_server.reasoning
  type: text
  ignored_if: [no parsing, policy.generation.http_server.reasoning is set]
  help: Any name turns it on.
policy.generation.vllm_cfg.http_server_serving_chat_kwargs.chat_template: &template
  feeds: policy.tokenizer.chat_template
  ignored_if: no parsing
  help: It wins if every dataset is an agent's or Gym's. Otherwise the two must be equal.
policy.generation.{vllm_cfg.http_server_serving_chat_kwargs,trtllm_cfg}.default_chat_template_kwargs:
  {<<: *template, feeds: policy.tokenizer.chat_template_kwargs}
policy.generation.vllm_cfg.http_server_serving_chat_kwargs.chat_template_kwargs:
  feeds: policy.tokenizer.chat_template_kwargs
  help: The older name of `default_chat_template_kwargs`.
policy.generation.vllm_cfg.http_server_serving_chat_kwargs.chat_template_content_format:
  type: auto|string
  help: A message's content always reaches the template as a string.
policy.generation.vllm_cfg.http_server_serving_chat_kwargs.response_role:
  type: assistant
  help: Replies are always the assistant's.
policy.generation.vllm_cfg.http_server_serving_chat_kwargs.exclude_tools_when_tool_choice_none:
  type: flag
  refused_if: {it is on: "true needs hiding tools, which Samestep does not support; set it to false"}
  help: The model always sees a request's tools.

policy.generation.sglang_cfg: {<<: *backend, ignored_if: policy.generation.backend is not sglang}
policy.generation.sglang_cfg.context_length: *length
policy.generation.sglang_cfg.model_path: {repeats: policy.model_name}
policy.generation.sglang_cfg.tokenizer_path: {repeats: policy.tokenizer.name}

policy.generation.trtllm_{cfg,kwargs}:
  {<<: *backend, ignored_if: policy.generation.backend is not trtllm}
policy.generation.trtllm_kwargs.max_seq_len: *length
policy.generation.trtllm_cfg.model_name: {repeats: policy.model_name}
policy.generation.trtllm_cfg.in_flight_weight_updates:
  {repeats: grpo.async_grpo.in_flight_weight_updates}
policy.generation.trtllm_cfg.recompute_kv_cache_after_weight_updates:
  {repeats: grpo.async_grpo.recompute_kv_cache_after_weight_updates}
policy.generation.trtllm_cfg.tool_parser:
  {<<: *tool_parser, type: qwen3|qwen3_coder, help: "`qwen3` means `hermes`."}

policy.generation.dynamo_cfg: {<<: *backend, ignored_if: policy.generation.backend is not dynamo}
policy.generation.dynamo_cfg.worker_args.tool_call_parser: *tool_parser
policy.generation.dynamo_cfg.worker_args.custom_jinja_template: *template
