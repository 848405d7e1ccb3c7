# The last stage of `make pipeline`, which fills in the data paths. It needs no reward.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 5.0e-5
  lr_schedule: linear
  generation: {max_new_tokens: 16}
teacher: {model_name: HuggingFaceTB/SmolLM2-360M-Instruct}
distillation:
  num_prompts_per_step: 8
  max_num_steps: 20
  max_val_samples: 64
  val_at_start: true
data:
  train: {data_path: "???"}
  validation: {data_path: "???"}
