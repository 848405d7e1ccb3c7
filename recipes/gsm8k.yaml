# GRPO on grade-school maths, sized for a laptop. The data comes from the Hugging Face hub. For files
# in GSM8K's format, add: data.train.data_path=train.jsonl data.validation.data_path=test.jsonl
#
# This model is small enough for any machine, but it solves very few of these problems, so most
# groups give it nothing to learn from. With more cores, name a stronger one.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 512
  lr: 5.0e-6
  lr_schedule: constant
  generation: {max_new_tokens: 192, temperature: 0.8, val_temperature: 0}
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 100
  val_period: 20
  val_at_start: true
  val_at_end: true
  max_val_samples: 128
loss_fn:
  reference_policy_kl_penalty: 0
data:
  train: {dataset_name: GSM8K, split: train}
  validation: {dataset_name: GSM8K, split: test}
  default: {env_name: math}
