#include <algorithm>
#include <cmath>

#include "kernels/cpu/isa/activations.h"
#include "kernels/cpu/isa/experts.h"

namespace samestep::cpu::SAMESTEP_ISA {
namespace {

// Leaves the ids ascending. Comparing strictly sends a tie to the lower id.
void choose_experts(const float* merits, int64_t experts, int64_t top_k, int64_t* ids) {
  for (int64_t expert = 0; expert < experts; ++expert) {
    int64_t place = std::min(expert, top_k);
    for (; place > 0 && merits[expert] > merits[ids[place - 1]]; --place) {
      if (place < top_k) ids[place] = ids[place - 1];
    }
    if (place < top_k) ids[place] = expert;
  }
  std::sort(ids, ids + top_k, [](int64_t a, int64_t b) { return a < b; });
}

// `sums` has room for a value for each group.
void keep_best_groups(float* merits, int64_t experts, const Routing& routing, float* sums) {
  const int64_t size = experts / routing.groups;
  for (int64_t group = 0; group < routing.groups; ++group) {
    std::array<int64_t, 2> best{};
    choose_experts(merits + group * size, size, 2, best.data());
    sums[group] = merits[group * size + best[0]] + merits[group * size + best[1]];
  }
  for (int64_t group = 0; group < routing.groups; ++group) {
    int64_t better = 0;
    for (int64_t other = 0; other < routing.groups; ++other)
      better += sums[other] > sums[group] || (sums[other] == sums[group] && other < group) ? 1 : 0;
    if (better >= routing.top_groups) std::fill_n(merits + group * size, size, -INFINITY);
  }
}

// Writes unnormalised scores, and returns what they must be divided by.
float score(const float* logits, int64_t experts, Scoring scoring, float* scores) {
  if (scoring == Scoring::kSigmoid) {
    for_each_vector(experts, [&](int64_t at, int64_t n) {
      store(sigmoid(load(logits + at, n)), scores + at, n);
    });
    return 1;
  }
  const Vec peak(largest(logits, experts));
  return sum_over(experts, [&](int64_t at, int64_t n) {
    const Vec share = keep_first(n, exp(load(logits + at, n) - peak), 0);
    store(share, scores + at, n);
    return share;
  });
}

}  // namespace

void route(const Logits& logits, const Routing& routing, const float* bias, int64_t* ids,
           float* weights) {
  const int64_t experts = logits.vocab;
  for_each_row(logits.rows, 8 * experts, [&](int64_t token) {
    const float* row = logits.data + token * experts;
    float* scores = thread_scratch(2 * experts + routing.groups);
    float* biased = scores + experts;
    float total = score(row, experts, routing.scoring, scores);
    if (bias != nullptr) {
      for (int64_t i = 0; i < experts; ++i) biased[i] = scores[i] + bias[i];
      if (routing.limits_groups()) keep_best_groups(biased, experts, routing, biased + experts);
    }
    int64_t* chosen = ids + token * routing.top_k;
    if (chosen[0] < 0)
      choose_experts(bias != nullptr ? biased : row, experts, routing.top_k, chosen);
    if (routing.renormalise) {
      total = 0;
      for (int64_t i = 0; i < routing.top_k; ++i) total += scores[chosen[i]];
      total += kRoutingEpsilon;
    }
    for (int64_t i = 0; i < routing.top_k; ++i) {
      weights[token * routing.top_k + i] = scores[chosen[i]] / total * routing.scale;
    }
  });
}

}  // namespace samestep::cpu::SAMESTEP_ISA
