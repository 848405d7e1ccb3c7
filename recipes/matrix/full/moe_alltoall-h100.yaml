# Not run.
defaults: [../moe_alltoall.yaml, parents/base.yaml, parents/qwen3_moe.yaml, parents/h100.yaml]
policy: {activation_checkpointing: true}  # Without it, AllToAll is predicted not to fit.
