# Qwen3-30B-A3B on 4 nodes of 8 B200s. It has not been run at full size.
defaults: qwen3-30b-a3b-h100.yaml
policy:
  activation_checkpointing: false
  hybridep: {preset: b200}
