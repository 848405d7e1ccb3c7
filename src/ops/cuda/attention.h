#pragma once

#include "ops/cuda/paths.h"
#include "ops/cuda/platform.h"
#include "ops/cuda/recent_plans.h"

namespace samestep::cuda {

struct AttentionPlan;

// A PageTable on the card.
struct PagedPlan {
  Tensor words;
  int64_t longest;
};

Tensor attend_paged(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                    const PagedPlan& plan, const Tensor& store);

// Flash attention over gathered keys trains and prefills, and our paged kernel decodes. Where
// there is a cache, either one can stand in for the other.
class Attention {
 public:
  Attention(const Platform& platform, Paths paths) : platform_(platform), paths_(paths) {}

  // As Backend::attention. Undefined if neither path takes it.
  Tensor run(const Tensor& qkv, const AttentionShape& shape, const AttentionLayout& layout,
             const Tensor& store);

 private:
  const Platform& platform_;
  Paths paths_;
  RecentPlans<AttentionPlan> plans_;
};

}  // namespace samestep::cuda
