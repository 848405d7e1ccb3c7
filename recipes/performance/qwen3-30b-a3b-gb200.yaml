# Qwen3-30B-A3B on 4 nodes of 4 GB200s, in one rack. It has not been run at full size.
#
# NVLink spans the rack, so all 16 ranks make one expert group in one domain.
defaults: qwen3-30b-a3b-h100.yaml
policy:
  activation_checkpointing: false
  expert_parallel_size: 16
  hybridep: {preset: gb200}
cluster: {gpus_per_node: 4}
