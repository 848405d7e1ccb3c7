#include "moe/hybrid_plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace samestep {
namespace {

using Ids = std::span<const int64_t>;
using TokenList = std::vector<int64_t>;  // Rows of the map.

void mark_subtrees(Interval node, int64_t share, std::vector<int64_t>& leaders) {
  if (node.begin / share == (node.end() - 1) / share) {
    std::fill_n(leaders.begin() + node.begin, node.size, node.begin);
    return;
  }
  mark_subtrees(node.part(0, 2), share, leaders);
  mark_subtrees(node.part(1, 2), share, leaders);
}

// Ids are summed together before a hop if they have the same `inner` leader, and after it if they
// have the same `outer` one.
struct Grouping {
  std::vector<int64_t> inner;
  std::vector<int64_t> outer;

  bool operator==(const Grouping&) const = default;
};

// A group of ranks that share the experts of `scope` equally.
struct Tier {
  Tier(int64_t experts, Interval scope, int64_t size, int64_t rank)
      : scope(scope),
        size(size),
        rank(rank),
        outputs{subtree_leaders(experts, scope.size / size), subtree_leaders(experts, scope.size)} {
    for (int64_t id = 0; id < experts; ++id) {
      gradients.inner.push_back(id - id % (scope.size / size));
      gradients.outer.push_back(id - id % scope.size);
    }
  }

  Interval share(int64_t peer) const { return scope.part(peer, size); }
  int64_t peer_of(int64_t id) const { return (id - scope.begin) / (scope.size / size); }

  Interval scope;
  int64_t size;
  int64_t rank;
  Grouping outputs;
  Grouping gradients;
};

class Planner {
 public:
  Planner(const RoutingMap& map, const Topology& topology, int64_t own_tokens)
      : map_(map),
        topology_(topology),
        rail_(topology.experts, {0, topology.experts}, topology.domains,
              topology.rank / topology.ranks_per_domain),
        domain_(topology.experts, rail_.share(rail_.rank), topology.ranks_per_domain,
                topology.rank % topology.ranks_per_domain) {
    plan_.tokens = own_tokens;
  }

  HybridPlan run() && {
    for (int64_t first = 0; first < map_.tokens; first += topology_.chunk_tokens) add_chunk(first);
    return std::move(plan_);
  }

 private:
  void add_chunk(int64_t first) {
    std::vector<Hop>& hops = plan_.chunks.emplace_back();
    std::vector<TokenList> relayed;  // What each rank of this domain has after the first hop.
    for (int64_t index = 0; index < domain_.size; ++index) {
      std::vector<TokenList> rail(rail_.size);
      for (int64_t domain = 0; domain < rail_.size; ++domain) {
        rail[domain] = chunk_of(domain * domain_.size + index, first);
      }
      if (rail_.size > 1 && index == domain_.rank) hops.push_back(hop(rail_, rail));
      relayed.push_back(rail_.size > 1 ? arrivals(rail, domain_.scope) : rail[0]);
    }
    if (domain_.size > 1) hops.push_back(hop(domain_, relayed));
    for (const int64_t token : arrivals(relayed, domain_.share(domain_.rank))) add_arrival(token);
  }

  TokenList chunk_of(int64_t rank, int64_t first) const {
    const int64_t end = rank == topology_.rank ? plan_.tokens : map_.tokens;
    TokenList tokens(std::clamp<int64_t>(end - first, 0, topology_.chunk_tokens));
    std::iota(tokens.begin(), tokens.end(), rank * map_.tokens + first);
    return tokens;
  }

  Ids ids_of(int64_t token, Interval within) const {
    const Ids all = map_.ids.subspan(token * map_.top_k, map_.top_k);
    const auto inside = [&](int64_t id) { return within.contains(id); };
    const auto first = std::ranges::find_if(all, inside);
    return {first, std::find_if_not(first, all.end(), inside)};
  }

  TokenList arrivals(std::span<const TokenList> sources, Interval within) const {
    TokenList tokens;
    for (const TokenList& source : sources) {
      std::ranges::copy_if(source, std::back_inserter(tokens),
                           [&](int64_t token) { return !ids_of(token, within).empty(); });
    }
    return tokens;
  }

  // Calls visit(ids) for each run of ids that have one leader.
  template <class Visit>
  static void for_each_run(Ids ids, const std::vector<int64_t>& leaders, const Visit& visit) {
    while (!ids.empty()) {
      size_t size = 1;
      while (size < ids.size() && leaders[ids[size]] == leaders[ids[0]]) ++size;
      visit(ids.first(size));
      ids = ids.subspan(size);
    }
  }

  Hop hop(const Tier& tier, std::span<const TokenList> sources) const {
    const TokenList& own = sources[tier.rank];
    Hop hop{{}, {}, {}, plan_combine(tier, tier.outputs, sources), {}};
    hop.gradients =
        tier.gradients == tier.outputs ? hop.outputs : plan_combine(tier, tier.gradients, sources);
    hop.sent = hop.gradients.received;
    hop.received = hop.gradients.sent;
    for (int64_t peer = 0; peer < tier.size; ++peer) {
      for (int64_t row = 0; row < std::ssize(own); ++row) {
        if (!ids_of(own[row], tier.share(peer)).empty()) hop.rows.push_back(row);
      }
    }
    return hop;
  }

  CombinePlan plan_combine(const Tier& tier, const Grouping& grouping,
                           std::span<const TokenList> sources) const {
    CombinePlan way{Counts(tier.size), Counts(tier.size), {}, {}};
    for (int64_t peer = 0; peer < tier.size; ++peer) {
      for (const int64_t token : sources[peer]) {
        for_each_run(ids_of(token, tier.share(tier.rank)), grouping.inner,
                     [&](Ids) { ++way.sent[peer]; });
      }
    }
    const auto add_sum = [&](Ids ids) {
      const size_t end = way.ids.size() + map_.top_k;
      for_each_run(ids, grouping.inner, [&](Ids run) {
        way.rows.push_back(way.received[tier.peer_of(run[0])]++);
        way.ids.push_back(run[0]);
      });
      way.rows.resize(end, -1);
      way.ids.resize(end, -1);
    };
    for (const int64_t token : sources[tier.rank]) {
      const Ids ids = ids_of(token, tier.scope);
      if (ids.empty()) add_sum(ids);  // One of this rank's own, which is routed nowhere.
      for_each_run(ids, grouping.outer, add_sum);
    }
    Counts first_row(tier.size);
    std::exclusive_scan(way.received.begin(), way.received.end(), first_row.begin(), int64_t{0});
    for (size_t i = 0; i < way.ids.size(); ++i) {
      if (way.ids[i] >= 0) way.rows[i] += first_row[tier.peer_of(way.ids[i])];
    }
    return way;
  }

  void add_arrival(int64_t token) {
    for_each_run(ids_of(token, domain_.share(domain_.rank)), domain_.outputs.inner, [&](Ids run) {
      plan_.arrival_of_output.push_back(plan_.arrivals);
      for (const int64_t& id : run) {
        plan_.ids.push_back(id);
        plan_.choices.push_back(&id - map_.ids.data());
      }
      plan_.ids.resize(plan_.arrival_of_output.size() * map_.top_k, -1);
      plan_.choices.resize(plan_.ids.size());
    });
    ++plan_.arrivals;
  }

  const RoutingMap& map_;
  const Topology& topology_;
  Tier rail_;
  Tier domain_;
  HybridPlan plan_;
};

}  // namespace

std::vector<int64_t> subtree_leaders(int64_t experts, int64_t share) {
  std::vector<int64_t> leaders(experts);
  mark_subtrees({0, experts}, share, leaders);
  return leaders;
}

HybridPlan plan_hybrid(const RoutingMap& map, const Topology& topology, int64_t own_tokens) {
  return Planner(map, topology, own_tokens).run();
}

}  // namespace samestep
