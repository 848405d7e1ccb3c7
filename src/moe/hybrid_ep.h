#pragma once

#include <array>
#include <vector>

#include "moe/dispatcher.h"
#include "moe/hybrid_plan.h"

namespace samestep {

// Sends a token once to each domain that needs it, and there once to each rank. Outputs are weighed
// and summed before they return. While one chunk of tokens crosses between domains, the one before
// spreads inside them.
class HybridEp final : public Dispatcher {
 public:
  HybridEp(const Mesh& mesh, std::shared_ptr<const Backend> ops, const ExpertShape& shape,
           int64_t chunk_tokens);

  Tensor run(const Dispatch& layer) override;

  // What one of these allocates, once.
  static int64_t buffer_bytes(const ExpertShape& shape, const Topology& topology);

 private:
  // One group of ranks. It has two chunks under way at most, and room for each at its largest.
  struct Link {
    RankGroup group;
    int64_t ranks_per_domain;
    std::array<Tensor, 2> near;  // On the side of the token's own rank.
    std::array<Tensor, 2> far;   // On the experts' side, unless the rows end there.
  };

  Tensor gather_routes(const Dispatch& layer);
  // From a row for each token here, to a row for each arrival.
  Tensor spread(const HybridPlan& plan, const Tensor& x);
  // The reverse, summing on the way.
  Tensor collect(const HybridPlan& plan, WayBack Hop::* way, const Tensor& rows);

  Topology topology_;
  std::vector<Link> links_;
  int64_t buffer_bytes_;
};

}  // namespace samestep
