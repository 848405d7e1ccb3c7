#include "kernels/cuda/sum_rows.h"

#include <algorithm>
#include <bit>

#include "core/types.h"
#include "kernels/cuda/quad.cuh"

// Sums each token's weighted rows in the binary tree that halves the range of expert ids. The
// order and the roundings are those of the CPU kernels.
namespace samestep::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 4;

// A token's tree in postfix order: take term i, then add to it the latest joins[i] partial sums.
struct Plan {
  int64_t rows[kWarpSize];
  float weights[kWarpSize];
  int ids[kWarpSize];
  int depths[kWarpSize];  // Of the node at which a term parts from the next.
  int joins[kWarpSize];
  int terms;
};

__device__ int parting_depth(int low_id, int high_id, int experts) {
  int depth = 0;
  for (int begin = 0, end = experts; end - begin > 1; ++depth) {
    const int middle = begin + (end - begin) / 2;
    if ((low_id < middle) != (high_id < middle)) break;
    (low_id < middle ? end : begin) = middle;
  }
  return depth;
}

// A term closes every node that is still open and is no shallower than the next.
__device__ int count_joins(const int* depths, int term) {
  int joins = 0;
  int shallowest = INT32_MAX;
  for (int i = term - 1; i >= 0 && depths[i] >= depths[term]; --i) {
    joins += depths[i] < shallowest ? 1 : 0;
    shallowest = min(shallowest, depths[i]);
  }
  return joins;
}

// For one warp to call.
__device__ void make_plan(const SumRows& terms, int64_t token, Plan& plan) {
  const int lane = lane_index();
  const int64_t choice = token * terms.top_k + lane;
  const int64_t id = lane < terms.top_k ? terms.ids[choice] : -1;
  const bool present = id >= terms.first_id && id < terms.end_id;
  const uint32_t lanes = __ballot_sync(kAllLanes, present);
  const int count = __popc(lanes);
  if (present) {
    const int term = __popc(lanes & ((1U << lane) - 1));
    plan.rows[term] = terms.indices[choice];
    plan.weights[term] = terms.weights != nullptr ? terms.weights[choice] : 1;
    plan.ids[term] = static_cast<int>(id);
  }
  if (lane == 0) plan.terms = count;
  __syncwarp();
  plan.depths[lane] =
      lane + 1 < count ? parting_depth(plan.ids[lane], plan.ids[lane + 1], terms.experts) : -1;
  __syncwarp();
  if (lane < count) plan.joins[lane] = count_joins(plan.depths, lane);
}

template <class Value>
__global__ void __launch_bounds__(kThreads) sum_rows_kernel(SumRows terms) {
  wait_for_earlier_kernels();
  auto& plan = static_shared<Plan>();
  const int64_t token = blockIdx.x;
  if (warp_index() == 0) make_plan(terms, token, plan);
  __syncthreads();
  const int64_t width = terms.width;
  const int64_t column = (int64_t{blockIdx.y} * kThreads + threadIdx.x) * kQuad;
  if (column >= width) return;
  // Registers cannot be indexed, so each thread's stack of partial sums is in shared memory.
  float* stack = dynamic_shared<float>() + int64_t{kQuad} * threadIdx.x;
  constexpr int kStackStep = kThreads * kQuad;
  Quad sum = {};
  for (int first = 0; first < plan.terms; first += kLoadsInFlight) {
    Quad rows[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t row = plan.rows[min(first + i, plan.terms - 1)];
      rows[i] = load_whole_quad(static_cast<const Value*>(terms.rows) + row * width + column);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i >= plan.terms) break;
      sum = rows[i] * plan.weights[first + i];
      for (int joins = plan.joins[first + i]; joins > 0; --joins) {
        stack -= kStackStep;
        sum = load_whole_quad(stack) + sum;
      }
      store_whole_quad(stack, sum);
      stack += kStackStep;
    }
  }
  const int64_t at = token * width + column;
  if (terms.residual != nullptr) sum = sum + load_whole_quad(terms.residual + at);
  if (terms.are_sums_fp32) return store_whole_quad(static_cast<float*>(terms.sums) + at, sum);
  store_whole_quad(static_cast<uint16_t*>(terms.sums) + at, sum);
}

}  // namespace

bool supports(const SumRows& args) {
  return args.tokens <= INT32_MAX && args.top_k >= 1 && args.top_k <= kWarpSize &&
         args.width % kQuad == 0 && ceil_div(args.width / kQuad, kThreads) <= UINT16_MAX &&
         args.experts >= 1 && args.experts <= INT16_MAX && is_aligned(args.rows) &&
         is_aligned(args.sums) && is_aligned(args.residual);
}

void sum_rows(const SumRows& args, Stream stream) {
  // Open nodes differ in depth. One more for the latest term, and one in case an id repeats.
  const int64_t levels = std::bit_width(static_cast<uint64_t>(args.experts - 1));
  const size_t stack_bytes = std::min(args.top_k, levels + 2) * kThreads * sizeof(Quad);
  const dim3 grid(args.tokens, ceil_div(args.width / kQuad, kThreads));
  launch_early(args.are_rows_fp32 ? sum_rows_kernel<float> : sum_rows_kernel<uint16_t>, grid,
               kThreads, stack_bytes, stream, args);
}

}  // namespace samestep::cuda
