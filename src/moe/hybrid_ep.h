#pragma once

#include <functional>
#include <vector>

#include "moe/dispatcher.h"

namespace samestep {

// Sends a token once to each domain, and there once to each rank. A rank weighs and sums its own
// experts' outputs, and the sums return the same way, adding up as they go.
//
// c10d needs each message's size on the host, so every message has room for every token. Sizes then
// depend on the number of rows alone: no routing can overflow them, and the host never reads a
// route. The experts' kernel picks its tokens on the device, from one exchange of the routing map.
class HybridEp final : public Dispatcher {
 public:
  HybridEp(const Mesh& mesh, std::shared_ptr<const Backend> ops, const ExpertShape& shape,
           int64_t chunk_tokens);

  Tensor run(const RoutedTokens& layer) override;
  int64_t agree_on_rows(int64_t own) const override;
  bool has_fixed_messages() const override { return true; }

 private:
  // Ranks that hold equal shares of the experts in `scope`. A rail is the ranks at one index of
  // each domain. Tokens go along their rail first, and then within each domain.
  struct Hop {
    RankGroup group;
    bool leaves_domain;
    Interval scope;

    Interval share(int64_t peer) const { return scope.part(peer, group.size()); }
  };
  // A rank's sums, for each of the largest subtrees of ids within its share.
  using Sums = std::vector<Tensor>;
  using Pending = std::function<Sums()>;

  Pending start_map(const RoutedTokens& layer);
  Sums run_held(const RoutedTokens& layer, const Tensor& rows, const Routes& routes) const;
  Pending start_dispatch(const Hop& hop, const Tensor& rows, at::ScalarType wire);
  Pending start_combine(const Hop& hop, const Sums& sums);
  void count(const Hop& hop, const Tensor& rows, int64_t rows_to_each);

  std::vector<Hop> hops_;
  int64_t chunk_tokens_;
};

}  // namespace samestep
