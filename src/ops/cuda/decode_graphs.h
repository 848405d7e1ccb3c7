#pragma once

#include <map>

#include "ops/cuda/platform.h"
#include "ops/decode_buffers.h"

namespace samestep::cuda {

// A decode step, as its graph is captured and checked.
struct DecodeStep {
  std::function<void()> launch;
  // Calls its argument to run the step, without advancing any state, and returns the results.
  std::function<std::vector<int64_t>(const std::function<void()>& run)> rehearse;
  OnAnyRank on_any_rank;
};

// One CUDA graph for each bucket of batch sizes, captured when it is first needed. NCCL needs all
// ranks to capture a collective together and to replay it together, so they agree on every turn.
class DecodeGraphs {
 public:
  // No step is captured that has so many rows that cuBLAS might run.
  DecodeGraphs(const Platform& platform, const DecodeLimits& limits);

  int64_t most_rows() const { return most_rows_; }
  // The rows that a step is padded to.
  int64_t bucket_of(int64_t rows) const;

  void run(int64_t rows, const DecodeStep& step);
  void forget();

 private:
  // Empty if this step cannot be replayed.
  Replay checked_graph(const DecodeStep& step);

  const Platform& platform_;
  int64_t most_rows_;  // 0 without graphs.
  int64_t vocab_;
  Capture capture_;
  std::map<int64_t, Replay> graphs_;
};

}  // namespace samestep::cuda
