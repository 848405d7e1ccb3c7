#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/blob_store.h"

namespace samestep {

// Every rank, in groups of ascending ranks.
using Partition = std::vector<std::vector<int64_t>>;

// The processes of a run, which Python has started or joined.
struct Cluster {
  int64_t ranks = 1;
  int64_t rank = 0;
  int64_t ranks_on_host = 1;
  // Creates torch.distributed process groups, and returns the name of this rank's. Every rank calls
  // it with the same partitions in the same order, and rank 0 only once its inputs are checked.
  std::function<std::string(const Partition&)> make_groups;
  BlobStore* store = nullptr;  // Of the data plane, if there is one.
  // A rank that survives a broken connection calls this, so that Python can find the lost rank.
  std::function<void(const std::string& symptom)> report_lost_contact = [](const std::string&) {};
};

}  // namespace samestep
