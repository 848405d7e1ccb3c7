# Nemotron-3-Super (120B) on 32 nodes of 8 H100s. It has not been run at full size.
#
# An expert group spans four nodes. A token crosses the network at most once to each of the other
# three, although it chooses 22 experts.
#
# This is NeMo RL's layout. With samples of full length it is predicted to fit 80 GB only while
# routing stays near even. `samestep plan` names a layout that fits under any routing.
defaults: qwen3-30b-a3b-h100.yaml
policy:
  model_name: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
  max_total_sequence_length: 8192
  logprob_batch_size: 1
  logprob_chunk_size: 2048
  lr: 5.0e-6
  warmup_steps: 13
  moe_router_bias_update_rate: 1.0e-3
  tensor_parallel_size: 4
  expert_parallel_size: 32
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 8}
loss_fn: {use_importance_sampling_correction: true}
cluster: {num_nodes: 32}
