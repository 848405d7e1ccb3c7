# `make demo`. run.py writes the questions, and fills in the two data paths.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 96
  lr: 2.0e-5
  lr_schedule: linear
  generation: {max_new_tokens: 8}
  train_micro_batch_size: 8
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 24
  val_period: 0
  val_at_start: true
  val_at_end: true
loss_fn:
  reference_policy_kl_penalty: 0
checkpointing: {save_period: 100, keep_top_k: 1}
data:
  train: {data_path: "???"}
  validation: {data_path: "???"}
  default: {env_name: python, system_prompt_file: system.txt}
env:
  python: {reward: "task.py:first_number_is_right", num_workers: 1}
