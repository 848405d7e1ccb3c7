#include "kernels/cuda/attention.h"

#include <algorithm>
#include <cmath>

#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/cuda/quad.cuh"

// A span is an online softmax over its blocks that starts afresh, and spans are merged one by one
// in ascending order. A key that a query cannot see adds zeros, which change none of its bits, so
// any queries may share an MMA. Whole tasks merge their spans in registers. Split tasks are the
// same kernel with one warp, and leave the rest of the merge to a second kernel.
namespace samestep::cuda {
namespace attention {
namespace {

constexpr int kMergeThreads = 128;

// A partial result is a head's weighted sum of values, then its peak and its total weight.
constexpr int64_t partial_size(const AttentionShape& shape) { return shape.head_dim + kQuad; }

// What exponents are taken from. Before any key has been seen that is 0, to avoid -inf + inf.
__device__ __forceinline__ float origin_at(float peak) { return peak == -INFINITY ? 0 : peak; }

// One query's spans so far. Both kernels merge with this, and so get the same bits.
struct MergedSpans {
  __device__ __forceinline__ void add(float span_peak, float span_total) {
    const float higher = fmaxf(peak, span_peak);
    of_earlier = exp2_fast(peak - origin_at(higher));
    of_latest = exp2_fast(span_peak - origin_at(higher));
    peak = higher;
    total = mix(total, span_total);
  }

  // Merges a value of the span that was added last.
  __device__ __forceinline__ float mix(float earlier, float latest) const {
    return fmaf(earlier, of_earlier, latest * of_latest);
  }

  // What the merged values are multiplied by. A sink is a last span, of one key and no value.
  __device__ __forceinline__ float finish(const float* sinks, int head) {
    if (sinks == nullptr) return 1 / total;
    add(sinks[head] * kLog2E, 1);
    return of_earlier / total;
  }

  float peak = -INFINITY;
  float total = 0;
  float of_earlier = 0;
  float of_latest = 0;
};

// The online softmax of one span, for this lane's two queries. Scores are in base 2.
template <int kColumns>
struct Span {
  // Turns a block's products into its weights. A query's keys are counted from the block's first.
  __device__ __forceinline__ void weigh(Tiles<kBlockKeys>& scores, int half, int keys,
                                        const AttentionShape& shape) {
    const float scale = shape.scale * kLog2E;
    const auto for_each_score = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < kBlockKeys / 4; ++i)
        visit(i / 2 * 8 + i % 2, scores[i / 2][2 * half + i % 2]);
    };
    const int own = keys - column_in(0, 0);  // From this lane's first.
    if (__any_sync(kAllLanes, !sees(keys, 0, shape) || !sees(keys, kBlockKeys - 1, shape)))
      for_each_score(
          [&](int key, float& score) { score = sees(own, key, shape) ? score : -INFINITY; });
    float highest = -INFINITY;
    for_each_score([&](int, float score) { highest = fmaxf(highest, score); });
    const float peak = fmaxf(peaks[half], warp_max<4>(highest) * scale);
    const float origin = origin_at(peak);
    const float shrink = exp2_fast(peaks[half] - origin);
    peaks[half] = peak;
    totals[half] *= shrink;
    for_each_score([&](int, float& score) {
      score = exp2_fast(fmaf(score, scale, -origin));
      totals[half] += score;
    });
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) sums[i / 2][2 * half + i % 2] *= shrink;
  }

  float peaks[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};  // Over this lane's own keys.
  Tiles<kColumns> sums = {};
};

// A block's work on as many of a task's queries as it has rows.
template <int kDim, class Cores>
class QueryTile {
 public:
  static constexpr int kWarps = Cores::kWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kColumns = kColumnsOf<kDim>;
  static constexpr int kQueryBytes = SharedMatrix<kRows>::bytes(kDim);
  using Stream = ContextStream<Cores, kDim, kColumns>;

  __device__ __forceinline__ QueryTile(const Attention& args, const QueryTask& task,
                                       const Queries& queries, int first)
      : args_(args),
        task_(task),
        queries_(queries),
        first_(first),
        query_tile_(fetch_queries()),
        context_(args, task, {key_head()}, {value_head(args.shape), first_column<kDim>()},
                 dynamic_shared<uint8_t>() + kQueryBytes) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = own_query(half);
      end_keys_[half] = args.rows.first[queries.row(query)].keys;
    }
  }

  __device__ __forceinline__ void attend() {
#pragma unroll 1
    for (int key = task_.first_key; key < task_.end_key;) {
      const int end = min((key / kSpanKeys + 1) * kSpanKeys, task_.end_key);
      Span<kColumns> span;
#pragma unroll 1
      for (; key < end; key += kBlockKeys) add_block(span, key);
      merge(span);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_query(half) < queries_.count) kWarps == 1 ? store_partial(half) : store_result(half);
    }
  }

 private:
  __device__ __forceinline__ int own_query(int half) const {
    return first_ + row_in_block(2 * half);
  }

  __device__ __forceinline__ SharedMatrix<kRows> fetch_queries() const {
    const AttentionShape& shape = args_.shape;
    const SharedMatrix<kRows> tile{dynamic_shared<uint8_t>()};
    fetch_rows<kDim, kThreads>(tile, queries_.count - first_, shape.head_dim, [&](int row) {
      return queries_.in(args_.qkv, shape.width(), shape.head_dim, first_ + row);
    });
    return tile;
  }

  __device__ __forceinline__ void add_block(Span<kColumns>& span, int key) {
    Tiles<kBlockKeys> scores;
    const auto keys = context_.await_first();
    Cores::overlap([&] { Cores::template multiply_rows<kDim>(scores, query_tile_, keys); },
                   [&] { context_.fetch_ahead(key + kBlockKeys); });
    Cores::finish(scores);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      span.weigh(scores, half, end_keys_[half] - key, args_.shape);
    Cores::template add_weighted_rows<kColumns>(span.sums, scores,
                                                context_.await_second(key + kBlockKeys));
    Cores::finish(span.sums);
  }

  __device__ __forceinline__ void merge(const Span<kColumns>& span) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      merged_[half].add(span.peaks[half], warp_sum<4>(span.totals[half]));
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      float& sum = sums_[i / 4][i % 4];
      sum = merged_[i % 4 / 2].mix(sum, span.sums[i / 4][i % 4]);
    }
  }

  __device__ __forceinline__ void store_result(int half) const {
    const AttentionShape& shape = args_.shape;
    const int query = own_query(half);
    MergedSpans merged = merged_[half];
    store_row<kDim>(queries_.in(args_.out, shape.query_width(), shape.head_dim, query),
                    shape.head_dim, sums_, half, merged.finish(args_.sinks, queries_.head(query)));
    if (args_.log_sums == nullptr || !holds_first_column()) return;
    *queries_.in(args_.log_sums, shape.heads, 1, query) = merged.peak + log2f(merged.total);
  }

  __device__ __forceinline__ void store_partial(int half) const {
    const AttentionShape& shape = args_.shape;
    const int query = own_query(half);
    const int64_t number = args_.rows.first[queries_.row(query)].base + task_.last_span;
    float* partial =
        args_.partials + (number * shape.heads + queries_.head(query)) * partial_size(shape);
    store_row<kDim>(partial, shape.head_dim, sums_, half, 1);
    if (holds_first_column())
      store_two(partial + shape.head_dim, merged_[half].peak, merged_[half].total);
  }

  __device__ static bool holds_first_column() {
    return first_column<kDim>() + column_in(0, 0) == 0;
  }

  const Attention& args_;
  const QueryTask& task_;
  const Queries& queries_;
  int first_;
  SharedMatrix<kRows> query_tile_;
  Stream context_;
  int end_keys_[2];
  MergedSpans merged_[2];
  Tiles<kColumns> sums_ = {};
};

// The grid is tasks by key heads by parts of a head.
template <int kDim, class Cores>
__global__ void __launch_bounds__(Cores::kWarps* kWarpSize, 1)
    attention_kernel(const __grid_constant__ Attention args, List<QueryTask> tasks) {
  constexpr int kWarps = Cores::kWarps;
  wait_for_earlier_kernels();
  if (!Cores::exist()) return;
#pragma unroll 1
  for (int index = blockIdx.x; index < tasks.size; index += gridDim.x) {
    const QueryTask task = tasks.first[index];
    if (task.rows == 0) return;
    const Queries queries(args.shape, task.first_row, task.rows);
#pragma unroll 1
    for (int first = 0; first < queries.count; first += kWarps * kWarpRows) {
      QueryTile<kDim, Cores>(args, task, queries, first).attend();
      __syncthreads();
    }
    if (kWarps > 1) return;  // Each whole task has a block, and the loop would cost registers.
  }
}

// A thread for each four values of a row.
__global__ void __launch_bounds__(kMergeThreads) merge_spans_kernel(Attention args) {
  wait_for_earlier_kernels();
  const AttentionShape& shape = args.shape;
  const AttentionRow row = args.rows.first[blockIdx.x];
  const int column = (blockIdx.y * kMergeThreads + threadIdx.x) * kQuad;
  if (column >= shape.query_width() || (row.keys > 0 && row.end_span == 0)) return;
  const auto head_dim = static_cast<int>(shape.head_dim);
  MergedSpans merged;
  Quad sums = {};
#pragma unroll 4
  for (int64_t number = row.base + row.first_span; number < row.base + row.end_span; ++number) {
    const float* partial =
        args.partials + (number * shape.heads + column / head_dim) * partial_size(shape);
    const auto [peak, total] = load<float2>(partial + head_dim);
    merged.add(peak, total);
    sums = map_quads([&](float earlier, float latest) { return merged.mix(earlier, latest); }, sums,
                     load_whole_quad(partial + column % head_dim));
  }
  store_whole_quad(args.out + blockIdx.x * shape.query_width() + column,
                   row.keys > 0 ? sums * merged.finish(args.sinks, column / head_dim) : sums);
}

using WideCores = WarpProducts<4>;

template <int kDim, class Cores>
constexpr int kSharedBytes =
    QueryTile<kDim, Cores>::kQueryBytes + QueryTile<kDim, Cores>::Stream::kBytes;

template <int kDim, class Cores>
void launch_tasks(const Attention& args, List<QueryTask> tasks, int64_t blocks, Stream stream) {
  launch_early(attention_kernel<kDim, Cores>,
               dim3(blocks, args.shape.kv_heads, parts_of_head<kDim>(args.shape)),
               Cores::kWarps * kWarpSize, kSharedBytes<kDim, Cores>, stream, args, tasks);
}

}  // namespace
}  // namespace attention

bool supports(const AttentionShape& shape, int64_t shared_bytes) {
  using namespace attention;
  const int64_t widest = shared_bytes >= kSharedBytes<kWideDim, WideCores> ? kWideDim : 256;
  return shape.head_dim % kChunkValues == 0 && shape.head_dim <= widest && shape.scale > 0;
}

int64_t partial_floats(const AttentionShape& shape) {
  return shape.heads * attention::partial_size(shape);
}

void attend(const Attention& args, Stream stream) {
  using namespace attention;
  // A decode step's list is padded for the longest contexts, and even an idle block takes time.
  constexpr int64_t kFewestBlocks = 1024;
  const int64_t split_blocks = std::min(
      args.split.size, std::max(2 * args.rows.size, ceil_div(kFewestBlocks, args.shape.kv_heads)));
  for_whole_tasks<WideCores>(args, [&]<int kDim, class Cores>() {
    launch_tasks<kDim, Cores>(args, args.whole, args.whole.size, stream);
    launch_tasks<kDim, WarpProducts<1>>(args, args.split, split_blocks, stream);
  });
  if (args.split.size == 0) return;
  const dim3 grid(args.rows.size,
                  ceil_div(args.shape.query_width(), int64_t{kMergeThreads} * kQuad));
  launch_early(merge_spans_kernel, grid, kMergeThreads, 0, stream, args);
}

}  // namespace samestep::cuda
