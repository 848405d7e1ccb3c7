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

  Tensor run(const RoutedTokens& layer) override;

  // The bytes of buffers that the constructor allocates.
  static int64_t buffer_bytes(const ExpertShape& shape, const Topology& topology);

 private:
  // The group of one hop. At most two chunks are in flight, each with a worst-case buffer.
  struct Link {
    RankGroup group;
    int64_t ranks_per_domain;
    std::array<Tensor, 2> near;  // On the side of the token's own rank.
    std::array<Tensor, 2> far;   // On the experts' side, unless the rows end there.
  };

  Tensor gather_routes(const RoutedTokens& layer);
  // Dispatch: sends this rank's tokens, and returns the rows that arrive for its experts.
  Tensor dispatch(const HybridPlan& plan, const Tensor& x);
  // Combine: sends rows back along the same hops, summing them on the way.
  Tensor combine(const HybridPlan& plan, CombinePlan Hop::* way, const Tensor& rows);

  Topology topology_;
  std::vector<Link> links_;
  int64_t buffer_bytes_;
};

}  // namespace samestep
