title: Mixture-of-experts routers
intro: These keys have no effect on a model without experts.
---
policy.freeze_moe_router:
  type: flag
  if_unset: false, but true with `policy.megatron_cfg`
  help: Keeps the routers' weight matrices fixed.
policy.moe_router_load_balancing_type:
  type: none|aux_loss|global_aux_loss|seq_aux_loss
  if_unset: none
  help: >
    Adds a load-balancing loss for each layer, E · Σₑ fₑ · pₑ over its E experts, where fₑ is an
    expert's share of the routing choices and pₑ its mean routing probability. `seq_aux_loss`
    computes it for each sample. The other two compute it over the whole optimizer batch, not a
    micro-batch as Megatron's `aux_loss` does, which costs one more forward pass.
policy.moe_aux_loss_coeff:
  type: nonnegative
  if_unset: the model's `router_aux_loss_coef`
  help: The weight of the load-balancing loss, if there is one. `train/loss` leaves that loss out.
policy.moe_router_bias_update_rate:
  type: nonnegative
  if_unset: 0
  refused_if: {it is above 0 and lora: "would change the base model, which LoRA keeps; set it to 0"}
  help: After each update, an expert's routing bias rises by this much if the expert took fewer
    tokens than its layer's mean, and falls if it took more. It applies to models that have such a
    bias, even if their routers are frozen.
policy.router_replay.enabled:
  type: flag|null
  default: false
  null_is_default: true
  refused_if:
    it is on and gym:
      true needs router replay with NeMo Gym, which Samestep does not support; set it to false
  help: Makes the trainer route each token to the experts that the sampler chose. This matters only
    off-policy, since the two otherwise agree. The record takes 2 bytes for each token, layer and
    choice.
