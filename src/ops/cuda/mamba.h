#pragma once

#include "ops/backend.h"
#include "ops/cuda/paths.h"
#include "ops/cuda/platform.h"
#include "ops/cuda/recent_plans.h"

namespace samestep::cuda {

struct MambaPlan;

Trunk trunk_of(const Lineage& lineage);

// `trunks` holds the bytes of some Trunks, and only their rows of the result are written.
Tensor step_trunks(const Platform& platform, const Tensor& projected, const MambaShape& shape,
                   const MambaWeights& weights, const Tensor& trunks, const Tensor& store);

// The chunked scan trains and prefills, and our step kernel decodes. Where there is a store,
// either one can stand in for the other.
class Mamba {
 public:
  Mamba(const Platform& platform, Paths paths) : platform_(platform), paths_(paths) {}

  // As Backend::mamba. Undefined if neither path takes it.
  Tensor run(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
             const RecurrentLayout& layout, const Tensor& store);

 private:
  const Platform& platform_;
  Paths paths_;
  RecentPlans<MambaPlan> plans_;
};

}  // namespace samestep::cuda
