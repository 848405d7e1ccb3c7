#include <gtest/gtest.h>

#include "dice.h"
#include "dispatched_layer.h"
#include "ops/autograd.h"
#include "ops/backends.h"
#include "thread_ranks.h"

namespace samestep {
namespace {

std::shared_ptr<Dispatcher> hybrid_ep(const Cluster& cluster, int64_t per_domain,
                                      const ExpertShape& shape, std::shared_ptr<const Backend> ops,
                                      std::optional<int64_t> chunk = {}) {
  const Layout layout{.expert = cluster.ranks, .ranks_per_domain = per_domain};
  return make_dispatcher({DispatcherKind::kHybridEp, chunk},
                         *MeshMaker(cluster).mesh(layout, {0, cluster.ranks}), std::move(ops),
                         shape);
}

bool is_close(const Tensor& actual, const Tensor& expected) {
  return actual.allclose(expected, 1e-4, 1e-3);
}

// Some cases have ranks that are no power of two, ranks without tokens, all tokens on one rank,
// several chunks, or so many tokens that a rank's own run ahead.
TEST(HybridEp, GivesOneRanksBitsAndItsGradients) {
  for (int64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int64_t domains = dice.between(1, 3);
    const int64_t per_domain = dice.between(domains == 1 ? 2 : 1, 3);
    const int64_t ranks = domains * per_domain;
    const int64_t experts = ranks * dice.pick({1, 3, 4});
    const ExpertShape shape =
        DispatchedLayer::shape_of(experts, dice.between(1, std::min<int64_t>(6, experts)));
    const int64_t favoured = dice.pick({0, 0, 1}) * shape.routing.top_k;
    const int64_t chunk = dice.pick({3, 4096});
    const auto ops = choose_backend(seed % 2 == 0 ? Precision::kFloat32 : Precision::kBfloat16);
    const int64_t many = chunk > 3 ? 64 * experts / shape.routing.top_k + 1 : 20;
    std::vector<DispatchedLayer> alone;
    std::vector<Tensor> expected;
    Tensor d_up;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const int64_t tokens = dice.pick({0, 1}) == 0 ? dice.between(0, 7) : many;
      const DispatchedLayer& layer =
          alone.emplace_back(*ops, shape, Interval{0, experts}, rank, tokens, favoured);
      backpropagate(expected.emplace_back(layer.run_alone()), layer.gradient);
      d_up = rank == 0 ? layer.weights.up.gradient : d_up.add(layer.weights.up.gradient);
    }
    run_ranks_as_threads(ranks, [&](const Cluster& cluster) {
      const auto dispatcher = hybrid_ep(cluster, per_domain, shape, ops, chunk);
      const DispatchedLayer& whole = alone[cluster.rank];
      const Interval held = Interval{0, experts}.part(cluster.rank, ranks);
      const DispatchedLayer own(*ops, shape, held, cluster.rank, whole.x.size(0), favoured);
      const Tensor y = own.run(*dispatcher, dispatcher->agree_on_rows(own.x.size(0)));
      EXPECT_TRUE(y.equal(expected[cluster.rank])) << seed;
      backpropagate(y, own.gradient);
      EXPECT_TRUE(is_close(own.x.grad(), whole.x.grad())) << seed;
      EXPECT_TRUE(is_close(own.logits.grad(), whole.logits.grad())) << seed;
      EXPECT_TRUE(is_close(own.weights.up.gradient, d_up.narrow(0, held.begin, held.size))) << seed;
    });
  }
}

TEST(HybridEp, TakesThreeCallsWithinADomainAndFiveAcrossAndTheSameBytesUnderAnyRouting) {
  const auto ops = choose_backend(Precision::kBfloat16);
  const ExpertShape shape = DispatchedLayer::shape_of(16, 4);
  for (const int64_t per_domain : {4, 2}) {
    run_ranks_as_threads(4, [&](const Cluster& cluster) {
      const auto dispatcher = hybrid_ep(cluster, per_domain, shape, ops);
      const auto traffic_of = [&](int64_t tokens, int64_t favoured) {
        const DispatchedLayer own(*ops, shape, {4 * cluster.rank, 4}, cluster.rank, tokens,
                                  favoured);
        take_collective_calls();
        own.run(*dispatcher, tokens);
        EXPECT_EQ(take_collective_calls().total(), per_domain == 4 ? 3 : 5);
        const Traffic traffic = dispatcher->take_traffic();
        return std::tuple(traffic.rows, traffic.cross_domain_bytes, traffic.buffer_bytes);
      };
      for (const int64_t tokens : {1, 300}) EXPECT_EQ(traffic_of(tokens, 0), traffic_of(tokens, 4));
    });
  }
}

}  // namespace
}  // namespace samestep
