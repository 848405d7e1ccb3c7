#include "kernels/cuda/routing.h"

#include <cmath>

#include "core/types.h"
#include "kernels/cuda/device.cuh"

namespace samestep::cuda {
namespace {

constexpr int kTokensPerBlock = 4;  // A warp for each.
constexpr int kThreads = kTokensPerBlock * kWarpSize;

// Turns one token's logits into scores.
struct Scorer {
  __device__ Scorer(const float* logits, int experts, Scoring scoring) : scoring(scoring) {
    if (scoring == Scoring::kSigmoid) return;
    for (int i = lane_index(); i < experts; i += kWarpSize) peak = fmaxf(peak, logits[i]);
    peak = warp_max(peak);
    for (int i = lane_index(); i < experts; i += kWarpSize) total += expf(logits[i] - peak);
    total = warp_sum(total);
  }

  __device__ float operator()(float logit) const {
    return scoring == Scoring::kSigmoid ? 1 / (1 + expf(-logit)) : expf(logit - peak) / total;
  }

  Scoring scoring;
  float peak = -INFINITY;
  float total = 0;
};

// An integer that sorts as ATen sorts floats: the two zeros tie, and NaN is above all.
__device__ uint32_t sortable(float merit) {
  const uint32_t magnitude = __float_as_uint(merit) & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return UINT32_MAX;
  return merit < 0 ? 0x80000000U - magnitude : 0x80000000U + magnitude;
}

// A bit for each group of experts that the token may choose from. Lane i weighs group i.
__device__ uint32_t best_groups(const RouteArguments& call, const float* logits,
                                const Scorer& score) {
  const auto groups = static_cast<int>(call.routing.groups);
  const int size = static_cast<int>(call.experts) / groups;
  float best = -INFINITY;
  float second = -INFINITY;
  for (int i = 0; lane_index() < groups && i < size; ++i) {
    const int expert = lane_index() * size + i;
    const float merit = score(logits[expert]) + call.bias[expert];
    second = fmaxf(second, fminf(best, merit));
    best = fmaxf(best, merit);
  }
  const uint32_t own = sortable(best + second);
  int better = 0;
  for (int group = 0; group < groups; ++group) {
    const uint32_t other = __shfl_sync(kAllLanes, own, group);
    better += other > own || (other == own && group < lane_index()) ? 1 : 0;
  }
  return __ballot_sync(kAllLanes, better < call.routing.top_groups);
}

// Gives lane i the expert that comes i-th. Each lane reads only the merits that it wrote.
__device__ int choose(const uint32_t* merits, int experts, int top_k) {
  int chosen = INT32_MAX;
  uint64_t previous = UINT64_MAX;
  for (int place = 0; place < top_k; ++place) {
    uint64_t best = 0;
    for (int i = lane_index(); i < experts; i += kWarpSize) {
      const uint64_t key = uint64_t{merits[i]} << 32 | static_cast<uint32_t>(experts - i);
      if (key < previous && key > best) best = key;
    }
    previous = warp_reduce(best, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
    if (lane_index() == place) chosen = experts - static_cast<int>(previous & UINT32_MAX);
  }
  return chosen;
}

// Sorts the distinct ids of the first lanes.
__device__ int ascending(int id, int count) {
  int rank = 0;
  for (int lane = 0; lane < count; ++lane) rank += __shfl_sync(kAllLanes, id, lane) < id ? 1 : 0;
  int source = 0;
  for (int lane = 0; lane < count; ++lane) {
    if (__shfl_sync(kAllLanes, rank, lane) == lane_index()) source = lane;
  }
  return __shfl_sync(kAllLanes, id, source);
}

__global__ void __launch_bounds__(kThreads) route_tokens(RouteArguments call) {
  wait_for_earlier_kernels();
  const int64_t token = int64_t{blockIdx.x} * kTokensPerBlock + warp_index();
  if (token >= call.tokens) return;
  const auto experts = static_cast<int>(call.experts);
  const auto top_k = static_cast<int>(call.routing.top_k);
  const float* logits = call.logits + token * experts;
  const Scorer score(logits, experts, call.routing.scoring);
  uint32_t* merits = dynamic_shared<uint32_t>() + warp_index() * call.experts;
  const bool is_limited = call.bias != nullptr && call.routing.limits_groups();
  const uint32_t groups = is_limited ? best_groups(call, logits, score) : 1;
  const int group_size = is_limited ? experts / static_cast<int>(call.routing.groups) : experts;
  for (int i = lane_index(); i < experts; i += kWarpSize) {
    const float merit = call.bias != nullptr ? score(logits[i]) + call.bias[i] : logits[i];
    merits[i] = (groups >> i / group_size & 1) != 0 ? sortable(merit) : 0;
  }
  int64_t id = ascending(choose(merits, experts, top_k), top_k);

  const bool is_choice = lane_index() < top_k;
  const int64_t choice = token * top_k + lane_index();
  if (is_choice && call.replayed != nullptr && call.replayed[choice] >= 0) {
    id = call.replayed[choice];
  }
  float weight = is_choice && id < experts ? score(logits[id]) : 0;
  if (call.routing.renormalise) weight /= warp_sum(weight) + kRoutingEpsilon;
  if (!is_choice) return;
  call.ids[choice] = id;
  call.weights[choice] = weight * call.routing.scale;
}

}  // namespace

bool supports(const RouteArguments& arguments) {
  const int64_t top_k = arguments.routing.top_k;
  return top_k >= 1 && top_k <= kMostChoices && top_k <= arguments.experts &&
         arguments.experts <= kMostExperts &&
         (!arguments.routing.limits_groups() || arguments.routing.groups <= kWarpSize) &&
         arguments.tokens <= INT32_MAX;
}

void route(const RouteArguments& arguments, Stream stream) {
  launch_early(route_tokens, ceil_div(arguments.tokens, kTokensPerBlock), kThreads,
               kTokensPerBlock * arguments.experts * sizeof(uint32_t), stream, arguments);
}

}  // namespace samestep::cuda
