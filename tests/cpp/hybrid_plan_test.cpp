#include "moe/hybrid_plan.h"

#include <gtest/gtest.h>

#include <set>

#include "core/error.h"
#include "dice.h"

// Every rank's plan is carried out on symbols, so that a sum shows its order in its brackets.
namespace samestep {
namespace {

using NamedRows = std::vector<std::string>;
using Ids = std::vector<int64_t>;

std::string tree_sum(const Ids& ids, const NamedRows& terms, int64_t low, int64_t high) {
  if (high - low == 1) {
    const auto found = std::ranges::find(ids, low);
    return found == ids.end() ? "" : terms[found - ids.begin()];
  }
  const std::string left = tree_sum(ids, terms, low, (low + high) / 2);
  const std::string right = tree_sum(ids, terms, (low + high) / 2, high);
  return left.empty() || right.empty() ? left + right : "(" + left + "+" + right + ")";
}

class Simulation {
 public:
  explicit Simulation(int64_t seed) : dice_(seed) {
    for (int64_t rank = 0; rank < ranks_; ++rank) own_tokens_.push_back(dice_.pick({0, 1, 7, 20}));
    for (int64_t token = 0; token < ranks_ * kTokens; ++token) {
      Ids chosen = RandomKey(seed).child(token).permutation(experts_);
      chosen.resize(token % kTokens < own_tokens_[token / kTokens] && token % 11 != 3 ? top_k_ : 0);
      std::ranges::sort(chosen);
      chosen.resize(top_k_, -1);
      ids_.insert(ids_.end(), chosen.begin(), chosen.end());
    }
    const int64_t chunk = dice_.pick({1, 6, 128});
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      plans_.push_back(plan_hybrid({ids_, kTokens, top_k_},
                                   {experts_, domains_, per_domain_, rank, chunk},
                                   own_tokens_[rank]));
    }
    outputs_used_.resize(ranks_);
    sums_.resize(ranks_);
    for (int64_t first = 0; first < kTokens; first += chunk)
      run_chunk(first / chunk, {first, chunk});
  }

  void check() const {
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      ASSERT_EQ(std::ssize(sums_[rank]), own_tokens_[rank]);
      for (int64_t token = 0; token < own_tokens_[rank]; ++token) {
        EXPECT_EQ(sums_[rank][token],
                  expert_sum(concat(rank, ".", token), ids_of(rank * kTokens + token)));
      }
    }
    EXPECT_EQ(crossings_, fewest_crossings());
  }

 private:
  static constexpr int64_t kTokens = 20;

  Ids ids_of(int64_t row, const Ids& all) const {
    return {all.begin() + row * top_k_, all.begin() + (row + 1) * top_k_};
  }
  Ids ids_of(int64_t token) const { return ids_of(token, ids_); }

  std::string expert_sum(const std::string& token, const Ids& ids) const {
    NamedRows terms;
    for (const int64_t id : ids) terms.push_back(concat("e", id, "[", token, "]"));
    return tree_sum(ids, terms, 0, experts_);
  }

  int64_t fewest_crossings() const {
    int64_t count = 0;
    for (int64_t token = 0; token < ranks_ * kTokens; ++token) {
      std::set<int64_t> domains{token / kTokens / per_domain_};
      for (const int64_t id : ids_of(token)) {
        if (id >= 0) domains.insert(id / (experts_ / domains_));
      }
      count += std::ssize(domains) - 1;
    }
    return count;
  }

  bool crosses(size_t hop) const { return hop == 0 && domains_ > 1; }

  // As an all-to-all would, it insists that sender and receiver count alike.
  template <class Side>
  std::vector<NamedRows> exchange(const std::vector<NamedRows>& leaving, size_t hop,
                                  const Side& side_of) const {
    std::vector<NamedRows> arrived(ranks_);
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      const int64_t own = crosses(hop) ? rank / per_domain_ : rank % per_domain_;
      auto next = leaving[rank].begin();
      for (int64_t peer = 0; peer < std::ssize(side_of(rank).sent); ++peer) {
        const int64_t to = rank + (peer - own) * (crosses(hop) ? per_domain_ : 1);
        const int64_t count = side_of(rank).sent[peer];
        EXPECT_EQ(side_of(to).received[own], count);
        arrived[to].insert(arrived[to].end(), next, next + count);
        next += count;
      }
      EXPECT_TRUE(next == leaving[rank].end());
    }
    return arrived;
  }

  void run_chunk(int64_t chunk, Interval tokens) {
    std::vector<NamedRows> rows(ranks_);
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      for (int64_t t = tokens.begin; t < std::min(tokens.end(), own_tokens_[rank]); ++t)
        rows[rank].push_back(concat(rank, ".", t));
    }
    const size_t hops = plans_[0].chunks[chunk].size();
    for (size_t hop = 0; hop < hops; ++hop) {
      const auto hop_of = [&](int64_t rank) -> const Hop& {
        return plans_[rank].chunks[chunk][hop];
      };
      for (int64_t rank = 0; rank < ranks_; ++rank) {
        const NamedRows here = std::exchange(rows[rank], {});
        for (const int64_t row : hop_of(rank).rows) rows[rank].push_back(here.at(row));
        if (crosses(hop))
          crossings_ += total(hop_of(rank).sent) - hop_of(rank).sent[rank / per_domain_];
      }
      rows = exchange(rows, hop, hop_of);
    }
    for (int64_t rank = 0; rank < ranks_; ++rank) rows[rank] = run_experts(rank, rows[rank]);
    for (size_t hop = hops; hop-- > 0;) {
      const auto way_of = [&](int64_t rank) -> const CombinePlan& {
        return plans_[rank].chunks[chunk][hop].outputs;
      };
      rows = exchange(rows, hop, way_of);
      for (int64_t rank = 0; rank < ranks_; ++rank) rows[rank] = add_up(way_of(rank), rows[rank]);
    }
    for (int64_t rank = 0; rank < ranks_; ++rank)
      std::ranges::copy(rows[rank], std::back_inserter(sums_[rank]));
  }

  NamedRows run_experts(int64_t rank, const NamedRows& arrivals) {
    const HybridPlan& plan = plans_[rank];
    auto& [output, first_arrival] = outputs_used_[rank];
    NamedRows outputs;
    for (; output < std::ssize(plan.arrival_of_output); ++output) {
      const int64_t arrival = plan.arrival_of_output[output] - first_arrival;
      if (arrival >= std::ssize(arrivals)) break;
      for (const int64_t id : ids_of(output, plan.ids))
        EXPECT_TRUE(id < 0 || id / (experts_ / ranks_) == rank);
      outputs.push_back(expert_sum(arrivals[arrival], ids_of(output, plan.ids)));
    }
    first_arrival += std::ssize(arrivals);
    return outputs;
  }

  NamedRows add_up(const CombinePlan& way, const NamedRows& rows) const {
    NamedRows sums;
    for (int64_t sum = 0; sum < std::ssize(way.ids) / top_k_; ++sum) {
      NamedRows terms;
      for (const int64_t row : ids_of(sum, way.rows)) terms.push_back(row < 0 ? "" : rows.at(row));
      sums.push_back(tree_sum(ids_of(sum, way.ids), terms, 0, experts_));
    }
    return sums;
  }

  Dice dice_;
  int64_t domains_ = dice_.between(1, 4);
  int64_t per_domain_ = dice_.between(domains_ == 1 ? 2 : 1, 5);
  int64_t ranks_ = domains_ * per_domain_;
  int64_t experts_ = ranks_ * dice_.pick({1, 3, 8});
  int64_t top_k_ = dice_.between(1, std::min<int64_t>(8, experts_));
  Counts own_tokens_;
  Ids ids_;
  std::vector<HybridPlan> plans_;
  std::vector<std::pair<int64_t, int64_t>> outputs_used_;
  std::vector<NamedRows> sums_;
  int64_t crossings_ = 0;
};

TEST(HybridPlan, AnyTopologyKeepsTheTreesOrderAndCrossesOnceForEachDomain) {
  for (int64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Simulation(seed).check();
  }
}

}  // namespace
}  // namespace samestep
