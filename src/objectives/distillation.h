#pragma once

#include <cstdint>
#include <memory>

#include "objectives/objective.h"

namespace samestep {

struct DistillationConfig {
  int64_t topk_logits_k = 64;
  double forward_weight = 0.5;  // Of KL(teacher, student). The reverse KL has the rest.
  // If set, the student is not renormalised over the top k, and pays for its mass outside them.
  bool zero_outside_topk = false;
};

// On-policy distillation: at each token that the student sampled, the KL divergence between its
// distribution and the teacher's, over the teacher's top k.
std::unique_ptr<Objective> make_distillation(const DistillationConfig& config);

}  // namespace samestep
