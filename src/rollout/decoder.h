#pragma once

#include <map>
#include <memory>
#include <vector>

#include "model/model.h"
#include "ops/decode_buffers.h"
#include "rollout/scheduler.h"

namespace samestep {

// Without routes. The planner calls it too.
DecodeLimits decode_limits(const Architecture& model, const Place& place,
                           const SamplerLimits& limits);

// Runs decode steps, which draw one token for each row, in a backend's fixed buffers. The ranks of
// a tensor or expert group make every call together, and pad their steps to one size.
class Decoder {
 public:
  Decoder(const Model& model, const SamplerLimits& limits, int64_t route_ids_per_row);

  // Uploads a decode step. Returns false if any rank has other work, or there are no such buffers.
  bool stage(const Work& work, const Cache& cache);
  void run(const Cache& cache);
  Sampled collect() const;

 private:
  // What the ranks are agreeing on.
  enum class Question : uint8_t { kLimit, kRows, kStaging, kGraph };

  bool can_capture_collectives() const;
  int64_t most_among_ranks(Question question, int64_t own) const;
  // What it launches depends only on the number of rows, so a CUDA graph can replay it.
  void launch(const Cache& cache) const;

  const Model& model_;
  bool records_routes_;
  std::shared_ptr<DecodeBuffers> buffers_;
  std::vector<const void*> addresses_;  // Of the weights and the cache, as the graphs have them.
  std::map<int64_t, Traffic> traffic_;  // Of one step, by its rows.
};

}  // namespace samestep
