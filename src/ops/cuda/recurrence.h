#pragma once

#include <optional>

#include "ops/cuda/chunked_scan.h"
#include "ops/cuda/platform.h"

namespace samestep::cuda {

struct RecurrenceOptions {
  int64_t taps;
  bool has_store;
  bool has_backward;

  bool operator==(const RecurrenceOptions&) const = default;
};

// Whether the kernels can run this layout. They take no branches beside a store.
bool supports(const RecurrentLayout& layout, const Tensor& store);

// A RecurrentLayout on the card. Without a store, each prompt leaves its state in a slot of its own
// for its samples, as it does in the sampler.
struct UploadedRecurrence {
  UploadedRecurrence(const Platform& platform, const RecurrentLayout& layout,
                     const RecurrenceOptions& options);

  bool is_for(const RecurrentLayout& other, const RecurrenceOptions& other_options) const {
    return options == other_options && layout == other;
  }

  RecurrentLayout layout;
  RecurrenceOptions options;
  Tensor trunks;  // This and the next are arrays of Trunk.
  Tensor branches;
  int64_t forks = 0;
  std::optional<ScanPlan> scan;  // This and the next are for backward.
  Tensor runs;                   // An array of DeltaRun.
};

}  // namespace samestep::cuda
