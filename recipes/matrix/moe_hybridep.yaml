defaults: moe_alltoall.yaml
policy:
  moe_dispatcher: hybridep
  hybridep: {ranks_per_domain: 2}
