# What `make demo` trains when the hub cannot be reached: a tiny model with random weights.
defaults: demo.yaml
policy:
  model_name: "???"
  lr: 2.0e-3
  generation: {max_new_tokens: 1}
grpo: {num_prompts_per_step: 16, max_num_steps: 100, max_num_epochs: 10}
data:
  default: {system_prompt_file: null}
