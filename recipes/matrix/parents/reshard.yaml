# Two ranks split each matrix to train, and sample as two replicas.
policy:
  tensor_parallel_size: 2
  generation: {tensor_parallel_size: 1}
