# Qwen3-30B-A3B on 4 nodes of 8 H100s. It has not been run at full size.
#
# An expert group is one node, so dispatch never leaves NVLink. The sampler follows the trainer's
# layout, and so shares its model.
policy:
  model_name: Qwen/Qwen3-30B-A3B
  max_total_sequence_length: 4096
  train_micro_batch_size: 1
  logprob_batch_size: 2
  logprob_chunk_size: 1024
  activation_checkpointing: true
  lr: 3.0e-7
  lr_schedule: constant
  warmup_steps: 50
  expert_parallel_size: 8
  moe_dispatcher: hybridep
  hybridep: {preset: h100}
  # Megatron's conventions: routers are frozen, and norms do not decay.
  megatron_cfg: {enabled: true, defer_fp32_logits: true}
grpo: {num_prompts_per_step: 64, num_generations_per_prompt: 32}
loss_fn: {force_on_policy_ratio: true}
data:
  train: {dataset_name: OpenMathInstruct-2, split_validation_size: 0.05}
  default: {prompt_file: math.txt}
cluster: {gpus_per_node: 8, num_nodes: 4}
