# Not run.
defaults: [../nano_async_gym.yaml, parents/base.yaml, parents/nano.yaml, parents/workplace.yaml, parents/h100.yaml]
policy:
  generation:
    colocated: {resources: {gpus_per_node: 8, num_nodes: 1}}
cluster: {num_nodes: 3}  # One node cannot hold the trainer.
gates:
  step_time: median(data["timing/train/total_step_time"]) < 1000
