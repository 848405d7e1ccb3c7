# The first stage of `make pipeline`, which fills in the data paths.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 2.0e-5
  lr_schedule: constant
  train_global_batch_size: 8
sft: {max_num_steps: 16, val_at_start: true, val_at_end: true}
data:
  train: {data_path: "???"}
  validation: {data_path: "???"}
  default: {system_prompt_file: system.txt}
