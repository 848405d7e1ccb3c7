# Keys that never have an effect, as reason: {section: names}.
# `*` is any name that does not look like a misspelling of a listed one.

it only tunes another training backend:
  policy: >
    offload_optimizer_for_refit offload_policy_before_refit
    make_sequence_length_divisible_by refit_buffer_size_gb
  policy.tokenizer: use_fastokens
  policy.optimizer.kwargs: foreach fused capturable
  policy.{sequence_packing,dynamic_batching}: sequence_length_round
  policy.sequence_packing: algorithm microbatch_order fuse_loss max_sequences_per_bin
  policy.{dtensor,automodel}_cfg: >
    _v2 custom_parallel_plan clear_cache_every_n_steps
    checkpoint.* automodel_kwargs.force_hf automodel_kwargs.backend
    automodel_kwargs.use_liger_kernel automodel_kwargs.attn_implementation
    automodel_kwargs.use_sdpa_patching
  policy.{megatron_cfg,generation.mcore_generation_config}: >
    transformer_impl attention_backend cuda_graph_impl
    cuda_graph_modules cuda_graph_scope cuda_graph_warmup_steps apply_rope_fusion
    bias_activation_fusion gradient_accumulation_fusion use_fused_weighted_squared_relu
    pipeline_dtype cp_comm_type
  policy.megatron_cfg: >
    checkpoint.* distributed_data_parallel_config.* converter_type force_reconvert_from_hf
    empty_unused_memory_level clear_memory_caches_before_refit use_gloo_process_groups
    fine_grained_activation_offloading offload_modules recompute_granularity recompute_modules
    use_fused_linear_logprobs fused_linear_logprobs_chunk_size
  policy.megatron_cfg.optimizer: >
    use_distributed_optimizer optimizer_offload_fraction
    overlap_cpu_optimizer_d2h_h2d sgd_momentum
  policy.megatron_cfg.scheduler: override_opt_param_scheduler
  grpo: calculate_advantages_on_gpu
  loss_fn: seq_logprob_error_in_loss
  data: num_workers
  cluster: master_port_range_low master_port_range_high segment_size
it only tunes another generation backend:
  policy: generation_batch_size
  policy.generation: >
    port_range_low port_range_high refit_transport refit_cfg.* real_quant_export_cpu_offload
    sglang_cfg.* sglang_cfg.quantization.* trtllm_cfg.* trtllm_kwargs.* vllm_kwargs.* dynamo
    dynamo_cfg.* dynamo_cfg.worker_args.* dynamo_cfg.frontend_args.*
    trtllm_kwargs.kv_cache_config.* use_async_rollouts
  policy.generation.mcore_generation_config: >
    sequence_parallel
    inference_cuda_graph_scope num_cuda_graphs use_cuda_graphs_for_non_decode_steps
    enable_chunked_prefill enable_prefix_caching unified_memory_level
    materialize_only_last_token_logits num_speculative_tokens refit_backend
    activation_checkpointing refit_execution_batch_bytes cuda_graph_sizing_distribution
    cuda_graph_max_tokens async_sched_mode http_server_num_replicas logging_step_interval
    prefix_caching_mamba_gb prefix_caching_eviction_policy prefix_caching_coordinator_policy
    prefix_caching_routing_alpha prefix_cache_ttl_seconds
  policy.generation.vllm_cfg: >
    async_engine enforce_eager use_tqdm use_deep_gemm enable_prefix_caching skip_tokenizer_init
    load_format enable_vllm_metrics_logger vllm_metrics_logger_interval reasoning_parser_plugin
    tool_parser_plugin http_refit_api_key_env_var http_refit_server_port zmq_refit_server_port
    reset_encoder_cache_after_weight_update enable_expert_parallel discard_weights_on_sleep
    refit_prequantize refit_cache_loader_routes refit_with_reload_api enable_return_routed_experts
    distributed_executor_backend
  policy.generation.vllm_cfg.http_server_serving_chat_kwargs: >
    enable_auto_tools request_logger return_tokens_as_token_ids trust_request_chat_template
    enable_prompt_tokens_details enable_force_include_usage enable_log_outputs enable_log_deltas
    log_error_stack
a sample always ends where the context does:
  policy.generation.vllm_cfg: cap_max_tokens_to_context
validation takes all of grpo.max_val_samples, in whatever batches the sampler makes:
  grpo: val_batch_size
  distillation: val_batch_size
validation is packed as policy.logprob_batch_size says:
  "{sft,dpo}": val_micro_batch_size
the teacher only runs forward, on the policy's tokens and in the policy's batches:
  teacher: "* dtensor_cfg.*"
  teacher.megatron_cfg: "* expert_tensor_parallel_size pipeline_model_parallel_size"
a prompt that is too long is always skipped:
  data: filter_overlong_prompts
NeMo Gym's episodes always come with the ids that were sampled:
  token_capture: "*"
a resumed run samples again what it had not trained on:
  "": rollout_recovery.* rollout_checkpointing.*
Samestep's models read only text:
  policy: is_vlm tokenizer.use_processor tokenizer.is_tokenizer_processor
  policy.{megatron_cfg,dtensor_cfg.automodel_kwargs,automodel_cfg.automodel_kwargs}: >
    freeze_config.freeze_vision_tower freeze_config.freeze_audio_tower
    freeze_config.freeze_vision_model freeze_config.freeze_vision_projection
  policy.megatron_cfg: >
    freeze_vision_model freeze_vision_projection freeze_sound_encoder freeze_sound_projection
    radio_force_cpe_eval_mode
an FP8 checkpoint is always widened for training:
  policy: dequantize_base_checkpoint
the server starts with NeMo Gym or policy.generation.http_server.enabled:
  policy.generation.{mcore_generation_config,vllm_cfg}: expose_http_server
the cache is sized by policy.generation.cache_tokens:
  policy.generation.mcore_generation_config: buffer_size_gb buffer_guaranteed_fraction
  policy.generation.vllm_cfg: gpu_memory_utilization
the sampler and the trainer share one precision and one logprob function:
  policy.generation.{mcore_generation_config,vllm_cfg}: logprobs_mode
  policy.generation.vllm_cfg: kv_cache_dtype fp32_lm_head
  policy.megatron_cfg: fp32_lm_head
master weights and optimizer state are always FP32:
  policy.megatron_cfg.optimizer: >
    bf16 fp16 params_dtype use_precision_aware_optimizer exp_avg_dtype exp_avg_sq_dtype
    store_param_remainders
  policy.optimizer.kwargs: >
    master_weights master_weight_dtype store_param_remainders exp_avg_dtype exp_avg_sq_dtype
routing is always FP32, and the same in sampler and trainer:
  policy.{megatron_cfg,generation.mcore_generation_config}: moe_router_dtype
recurrent state is always FP32:
  policy.{megatron_cfg,generation.mcore_generation_config}: >
    mamba_inference_ssm_states_dtype mamba_inference_conv_states_dtype
only the trainer's setting counts:
  policy.generation.mcore_generation_config: >
    freeze_moe_router moe_router_load_balancing_type moe_router_bias_update_rate
    moe_router_enable_expert_bias moe_aux_loss_coeff moe_token_dispatcher_type
    moe_flex_dispatcher_backend moe_hybridep_prepad_packed_inputs hybridep_use_mnnvl
    hybridep_num_ranks_per_nvlink_domain
the sampler has no pipeline:
  policy.generation.mcore_generation_config: >
    num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
weights are sharded within each domain, and optimizer state over all data-parallel ranks:
  policy.{dtensor,automodel}_cfg: dp_replicate_size
it only tunes how another backend runs experts:
  policy.{dtensor,automodel}_cfg: moe_parallelizer.*
  policy.{megatron_cfg,generation.mcore_generation_config}: >
    moe_permute_fusion moe_grouped_gemm moe_shared_expert_overlap moe_per_layer_logging
    track_moe_metrics moe_enable_deepep moe_hybridep_num_sms
    moe_pad_experts_for_cuda_graph_inference inference_grouped_gemm_backend
    inference_moe_token_dispatcher_type
adapters have policy.precision and no dropout, and run unmerged on the model's own kernels:
  policy.generation: lora_refit_mode
  policy.{dtensor,automodel}_cfg.lora_cfg: dropout_position use_triton lora_dtype
  policy.megatron_cfg.peft: dropout_position a2a_experimental lora_dtype
its feature is switched off:
  "": on_policy_distillation.*
  async_rl.sampler: target warmup_lookahead_versions
  data: custom_dataloader num_prompts_per_dataloader
  policy: >
    draft.* router_replay.* reward_model_cfg.* disable_modelopt_layer_spec quant_calib_data
    quant_calib_size quant_batch_size quant_sequence_length quant_fold_frozen_weight_snap
  policy.generation: real_quant_ignore nvfp4_pertoken_rollout.*
  policy.megatron_cfg: >
    fp8_cfg.* fp4_cfg.* mtp_loss_scaling_factor mtp_use_repeated_layer mtp_detach_heads
    first_last_layers_bf16 num_layers_at_start_in_bf16 num_layers_at_end_in_bf16
  policy.generation.vllm_cfg: pow2_weight_scaling_factors pow2_activation_scaling_factors
a sampler that fails always ends the run, which can be resumed:
  grpo.async_grpo: max_generation_failures
  async_rl: generation_fleet_health.* generation_router.* stall_watchdog.*
  async_rl.rollout_failure: native.generation_timeout_s
a failed episode is unscored, within env.*.max_unscored_fraction, and its prompt keeps its place:
  async_rl.rollout_failure: >
    max_infra_attempts_per_prompt max_data_attempts_per_prompt backoff_base_s max_backoff_s
    max_skipped_prompts max_consecutive_dropped_prompts min_step_batch_fraction
    on_dropped_prompt max_replacement_attempts replacement_reserve_prompts
    nemo_gym.max_row_attempts
it only tunes NeMo RL's transport:
  data_plane: "* mooncake_cpu.*"
  async_rl: num_advantage_workers
no dataset uses this environment:
  env: "*"
it has no effect in NeMo RL's GRPO either:
  loss_fn: positive_example_nll_weight
  grpo: >
    penalize_invalid_tool_call penalize_malformed_thinking invalid_tool_call_strategy
    num_val_generations_per_prompt
  policy: activation_checkpointing_enabled
  policy.megatron_cfg: >
    train_iters do_not_average_loss cp_normalize calculate_per_token_loss scale_loss_by_dp_cp_size
  policy.generation.vllm_cfg: enable_thinking enforce_monotonicity
  data: add_system_prompt
a checkpoint always holds a complete safetensors model:
  checkpointing: model_save_format save_consolidated
metrics go to metrics.jsonl, TensorBoard and W&B, and samples to rollouts.jsonl:
  env: should_log_nemo_gym_responses
  async_rl: diagnostics log_full_train_data
  "": telemetry.*
  logger: >
    mlflow_enabled swanlab_enabled wandb.* mlflow.* swanlab.* tensorboard.*
    monitor_gpus gpu_monitoring.* num_val_samples_to_print num_train_samples_to_print
