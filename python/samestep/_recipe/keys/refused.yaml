# What Samestep does not support. `{a,b}` in a section's name stands for both.

# The top-level sections that make a recipe one of another algorithm, unless they are null.
algorithms:
  mixed preference optimisation (MPO): [mpo]
  reward model training: [rm]
  PPO with a value model: [ppo, value, value_loss_fn]
  distillation from several teachers: [teachers]
  diffusion models (Flow-GRPO): [flow_grpo]
  NeMo RL's evaluation script: [eval]

# Patterns of the values that ask for images, video or sound.
media:
  policy.is_vlm: "true"
  policy.tokenizer.use_processor: "true"
  data.default.processor: vlm_.*
  data.dataset_name: &media_datasets >
    clevr.cogent | geometry3k | refcoco | mmpr.* | avqa | audiomcq | daily-omni | (.*/)?mmau
  data.default.dataset_name: *media_datasets

# Features that Samestep lacks, with the values of each key that leave the feature off. So does
# null. `{}` in a feature's name is the value.
refused:
  the NIXL store:
    data_plane: {backend: [simple, mooncake_cpu]}
  a custom sampler class:
    async_rl.sampler: {name: [in_order, weight_fifo, windowed, ready_first]}
  eviction by ready_first (the windowed sampler evicts):
    async_rl.sampler: {evict_stale_samples: [false]}
  a teacher that is quantised by a backend (use teacher.quantisation.format):
    teacher: {quant_cfg: []}
  DoRA:
    policy.{dtensor,automodel}_cfg.lora_cfg: {use_dora: [false]}
  adapters from another run:
    policy.{dtensor_cfg.lora_cfg,automodel_cfg.lora_cfg,megatron_cfg.peft}: {restore_from: []}
  FP8 training:
    policy.megatron_cfg.fp8_cfg: {enabled: [false]}
  an FP8 cache:
    policy.generation.vllm_{cfg,kwargs}: {kv_cache_dtype: [auto, bfloat16]}
    policy.generation.sglang_cfg: {kv_cache_dtype: [auto, bfloat16, bf16]}
    policy.generation.trtllm_kwargs: {kv_cache_config.dtype: [auto, bfloat16]}
  another kind of quantisation than policy.generation.quantisation:
    policy.megatron_cfg.fp4_cfg: {enabled: [false]}
    policy.generation: {real_quant: [false], nvfp4_pertoken_rollout.enabled: [false]}
    policy.generation.vllm_kwargs: {quantization: [], quantization_config: []}
    policy.generation.sglang_cfg: {quantization.scheme: [bf16], torchao_config: [""]}
    policy.generation.trtllm_kwargs: {quant_config: []}
    policy.generation.trtllm_cfg: {precision: [bfloat16, float32, float16, auto]}
    policy.megatron_cfg: {te_precision_config_file: []}
    policy{,.generation}: {quant_cfg: []}
  multi-token prediction (MTP):
    policy.megatron_cfg: {mtp_num_layers: [0]}
  draft models:
    policy.draft: {enabled: [false]}
  a teacher for each agent (name one as teacher.model_name):
    on_policy_distillation: {enabled: [false]}
  group-limited routing:
    policy.{megatron_cfg,generation.mcore_generation_config}:
      {moe_router_num_groups: [], moe_router_group_topk: []}
  the environment {}:
    data.default: {env_name: [math, python, agent, sliding_puzzle_game, nemo_gym, none]}
  NeMo RL's old layout of `data` (the key now belongs under data.train or data.default):
    data: >
      dataset_name prompt_file system_prompt_file split input_key output_key train_data_path
      val_data_path train_split val_split
  banned words:
    policy.generation: {bad_words: [[]]}
  filtering by reward variance (grpo.use_dynamic_sampling comes close):
    grpo: {zero_variance_prompt_filtering: [false]}
  dropping partly failed groups:
    token_capture: {min_valid_fraction_per_group: []}
  a Megatron-Bridge recipe:
    policy: {megatron_recipe: []}
  a Megatron checkpoint as the model (give a Hugging Face folder as policy.model_name):
    policy: {pretrained_checkpoint: []}
  a custom worker class:
    policy{,.generation}: {worker_extension_cls_fqn: []}
    policy.generation.vllm_kwargs: {worker_cls: [auto], worker_extension_cls: [""]}
  a choice of the model's revision (`hf download --revision` gives a folder to name instead):
    policy.generation.{vllm_kwargs,sglang_cfg,trtllm_kwargs}:
      {revision: [main], tokenizer_revision: [main], code_revision: [main]}
  a sampler with other weights than the policy's (use policy.model_name):
    policy.generation.vllm_kwargs: {model: [], model_weights: [""]}
    policy.generation.sglang_cfg: {lora_paths: [[]]}
    policy.generation.trtllm_kwargs: {model: [], lora_config: []}
  a backend's own sampling settings (use temperature, top_p and the like in policy.generation):
    policy.generation.vllm_kwargs:
      {override_generation_config: [{}], generation_config: [auto, vllm]}
    policy.generation.sglang_cfg: {preferred_sampling_params: []}
  logits processors:
    policy.generation.vllm_kwargs: {logits_processors: [[]], watermark_config: []}
    policy.generation.trtllm_kwargs: {batched_logits_processor: []}
  a backend's own tokenizer or template (use policy.tokenizer):
    policy.generation.{vllm_kwargs,sglang_cfg,trtllm_kwargs}:
      {tokenizer_mode: [auto, hf, slow], chat_template: []}
  a backend's own limit on prompts (use data.max_input_seq_length):
    policy.generation.trtllm_kwargs: {max_input_len: []}
  Dynamo's command line:
    policy.generation.dynamo_cfg.{worker_args,frontend_args}: {extra_cli_args: [[]]}
  sampling that is held to a tool's schema:
    policy.generation.dynamo_cfg.worker_args: {enable_structural_tag: [false]}
  a frozen language model:
    policy.{megatron_cfg,dtensor_cfg.automodel_kwargs,automodel_cfg.automodel_kwargs}:
      freeze_config.freeze_language_model: [false]
  multiple dataloaders:
    data: {use_multiple_dataloader: [false]}
  reward models:
    policy.reward_model_cfg: {enabled: [false]}
  changes to a backend's model (use policy.hf_config_overrides):
    policy.{megatron_cfg,generation.mcore_generation_config}: {model_overrides: [{}]}
    policy.generation.vllm_kwargs:
      hf_overrides: [{}]
      model_class_overrides: [{}]
      rope_scaling: [{}]
      rope_theta: []
      disable_sliding_window: [false]
      runner: [auto, generate]
      convert: [auto, none]
    policy.generation.sglang_cfg: {json_model_override_args: ["{}"]}
    policy.generation.trtllm_kwargs: {model_kwargs: [{}], sparse_attention_config: []}
  variants of AdamW:
    policy.optimizer.kwargs:
      {amsgrad: [false], maximize: [false], adam_w_mode: [true], bias_correction: [true]}
  a warm-up given as a fraction (use lr_warmup_iters):
    policy.megatron_cfg.scheduler: {lr_warmup_fraction: []}
