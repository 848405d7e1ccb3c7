#pragma once

#include <memory>

#include "model/model.h"
#include "ops/decode_buffers.h"
#include "rollout/scheduler.h"

namespace samestep {

// Runs the steps that draw one token for each row, in a backend's fixed buffers.
class Decoder {
 public:
  Decoder(const Model& model, const SamplerLimits& limits, int64_t route_ids_per_row);

  // False for any other step, and on a backend without such buffers.
  bool stage(const Work& work);
  // Of the staged step it knows only the number of rows.
  void launch(const Cache& cache) const;
  Sampled collect() const;

 private:
  const Model& model_;
  bool records_routes_;
  std::shared_ptr<DecodeBuffers> buffers_;
};

}  // namespace samestep
