#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "model/shard.h"
#include "ops/backend.h"
#include "parallel/mesh.h"
#include "parallel/transfers.h"

namespace samestep {

// Flat values of some parameters.
using ParameterValues = std::vector<std::pair<ParameterId, Tensor>>;

// Joins the shares of a domain's ranks (see sharers_of) into their slices. They all make each call.
class DomainShares {
 public:
  DomainShares(const ParameterTable& table, const Shard& shard, Mesh mesh, const Backend& ops);

  // False if this rank's share is its whole slice.
  bool is_shared(ParameterId id) const { return !entries_[id].join.sent.empty(); }
  const Boxes& share(ParameterId id) const { return entries_[id].share; }
  // Of the weight's values.
  at::ScalarType type(ParameterId id) const { return entries_[id].type; }

  // In FP32, and compared with the senders' checksums.
  ParameterValues gather(const ParameterValues& shares) const;
  // In a type that Backend::pack takes. The function waits for them.
  std::function<ParameterValues()> start_gather(const ParameterValues& shares) const;

 private:
  struct Entry {
    Boxes slice;
    Boxes share;
    Move join;
    at::ScalarType type;
    bool is_of_experts;
  };

  std::function<ParameterValues()> start(const ParameterValues& shares, bool of_experts,
                                         bool is_checked) const;

  Mesh mesh_;
  at::ScalarType narrow_type_;
  std::vector<Entry> entries_;
};

}  // namespace samestep
