#include <algorithm>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/cuda/quad.cuh"

// One kernel walks through each query's keys, and another through each key's readers. Both work the
// weights out again from the log-sums. That takes seven products where flash attention takes five,
// but needs no atomics, and no copy of a shared prompt's keys or of their gradients.
namespace samestep::cuda {
namespace attention {
namespace {

constexpr int kReaderTile = 32;  // Queries at a time. More would not fit in registers.
constexpr int kSumThreads = 128;

template <int kDim>
constexpr int kThreadsOf = kWarpsOf<kDim> * kWarpSize;
template <int kDim>
constexpr int kRowsOf = kWarpsOf<kDim> * kWarpRows;

// A matrix from this block's first column on.
template <int kDim, int kRows>
__device__ __forceinline__ SharedMatrix<kRows> own_columns(SharedMatrix<kRows> matrix) {
  return {matrix.first + SharedMatrix<kRows>::bytes(first_column<kDim>())};
}

// Some queries, and the gradients of their results.
template <int kDim, int kRows>
struct QueryRows {
  static constexpr int kBytes = 2 * SharedMatrix<kRows>::bytes(kDim);

  __device__ __forceinline__ explicit QueryRows(SharedMemory& memory)
      : queries(memory.matrix<kRows>(kDim)), d_outs(memory.matrix<kRows>(kDim)) {}

  __device__ __forceinline__ void fetch(const AttentionGradient& args, const Queries& all,
                                        int first) const {
    const AttentionShape& shape = args.forward.shape;
    const auto fetch_from = [&](SharedMatrix<kRows> into, const uint16_t* matrix, int64_t width) {
      fetch_rows<kDim, kThreadsOf<kDim>>(into, all.count - first, shape.head_dim, [&](int row) {
        return all.in(matrix, width, shape.head_dim, first + row);
      });
    };
    fetch_from(queries, args.forward.qkv, shape.width());
    fetch_from(d_outs, args.d_out, shape.query_width());
  }

  SharedMatrix<kRows> queries;
  SharedMatrix<kRows> d_outs;
};

// What the gradient of a query's scores needs besides the products.
struct alignas(16) QueryTerms {
  float log_sum;
  float overlap;  // Of its result with that result's gradient.
  int keys;

  // Turns a product with a key into its weight, and one with its value into the score's gradient.
  __device__ __forceinline__ void weigh(int key, const AttentionShape& shape, float& score,
                                        float& d_weight) const {
    score = sees(keys, key, shape) ? exp2_fast(fmaf(score, shape.scale * kLog2E, -log_sum)) : 0;
    d_weight = score * (d_weight - overlap);
  }
};

// The whole warp must call it. It leaves the overlap for the kernel of the keys.
__device__ QueryTerms terms_of(const AttentionGradient& args, const Queries& queries, int query) {
  const AttentionShape& shape = args.forward.shape;
  const uint16_t* out = queries.in(args.forward.out, shape.query_width(), shape.head_dim, query);
  const uint16_t* d_out = queries.in(args.d_out, shape.query_width(), shape.head_dim, query);
  float overlap = 0;
#pragma unroll 4
  for (int at = lane_index() % 4 * kQuad; at < shape.head_dim; at += 4 * kQuad)
    overlap = add_dot(load_whole_quad(out + at), load_whole_quad(d_out + at), overlap);
  overlap = warp_sum<4>(overlap);
  if (query >= queries.count) return {};
  if (lane_index() % 4 == 0 && blockIdx.z == 0)
    *queries.in(args.overlaps, shape.heads, 1, query) = overlap;
  return {*queries.in(args.forward.log_sums, shape.heads, 1, query), overlap,
          args.forward.rows.first[queries.row(query)].keys};
}

template <int kDim>
using OwnQueries = QueryRows<kDim, kRowsOf<kDim>>;

template <int kDim, class Cores>
constexpr int kQueryKernelBytes =
    OwnQueries<kDim>::kBytes + ContextStream<Cores, kDim, kDim>::kBytes;

template <int kDim, class Cores>
__device__ __forceinline__ void differentiate_queries(const AttentionGradient& args,
                                                      const QueryTask& task, const Queries& queries,
                                                      int first) {
  const AttentionShape& shape = args.forward.shape;
  SharedMemory memory;
  const OwnQueries<kDim> own(memory);
  own.fetch(args, queries, first);
  ContextStream<Cores, kDim, kDim> context(args.forward, task, {value_head(shape)}, {key_head()},
                                           memory.next);
  const QueryTerms terms[2] = {terms_of(args, queries, first + row_in_block(0)),
                               terms_of(args, queries, first + row_in_block(2))};
  Tiles<kColumnsOf<kDim>> sums = {};
#pragma unroll 1
  for (int key = task.first_key; key < task.end_key; key += kBlockKeys) {
    Tiles<kBlockKeys> scores, d_scores;
    const auto values = context.await_first();
    Cores::overlap([&] { Cores::template multiply_rows<kDim>(d_scores, own.d_outs, values); },
                   [&] { context.fetch_ahead(key + kBlockKeys); });
    Cores::finish(d_scores);
    const auto keys = context.await_second(key + kBlockKeys);
    Cores::template multiply_rows<kDim>(scores, own.queries, keys);
    Cores::finish(scores);
#pragma unroll
    for (int i = 0; i < kBlockKeys / 2; ++i) {
      terms[i % 4 / 2].weigh(key + column_in(i / 4, i % 4), shape, scores[i / 4][i % 4],
                             d_scores[i / 4][i % 4]);
    }
    Cores::template add_weighted_rows<kColumnsOf<kDim>>(sums, d_scores, own_columns<kDim>(keys));
    Cores::finish(sums);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = first + row_in_block(2 * half);
    if (query >= queries.count) continue;
    store_row<kDim>(queries.in(args.d_qkv, shape.width(), shape.head_dim, query), shape.head_dim,
                    sums, half, shape.scale);
  }
}

// The grid is tasks by key heads by parts of a head, as is the next kernel's.
template <int kDim, class Cores>
__global__ void __launch_bounds__(kThreadsOf<kDim>, 1)
    query_gradient_kernel(const __grid_constant__ AttentionGradient args) {
  if (!Cores::exist()) return;
  const QueryTask task = args.forward.whole.first[blockIdx.x];
  const Queries queries(args.forward.shape, task.first_row, task.rows);
#pragma unroll 1
  for (int first = 0; first < queries.count; first += kRowsOf<kDim>) {
    differentiate_queries<kDim, Cores>(args, task, queries, first);
    __syncthreads();
  }
}

// One of the two buffers that a task's readers pass through.
template <int kDim>
struct Readers {
  // The swizzle repeats after 8 lines, and the second buffer must start it afresh.
  static constexpr int kBytes = round_up(
      QueryRows<kDim, kReaderTile>::kBytes + kReaderTile * sizeof(QueryTerms), 8 * kLineBytes);

  __device__ __forceinline__ explicit Readers(SharedMemory memory)
      : rows(memory), terms(reinterpret_cast<QueryTerms*>(memory.next)) {}

  // Queries past the last get zeros, and so see no key.
  __device__ __forceinline__ void fetch(const AttentionGradient& args, const Queries& all,
                                        int first) const {
    if (first >= all.count) return;
    rows.fetch(args, all, first);
    if (threadIdx.x >= kReaderTile) return;
    const int query = first + threadIdx.x;
    const bool present = query < all.count;
    const int64_t heads = args.forward.shape.heads;
    QueryTerms& own = terms[threadIdx.x];
    copy_async_4(&own.log_sum, all.in(args.forward.log_sums, heads, 1, query), present);
    copy_async_4(&own.overlap, all.in(args.overlaps, heads, 1, query), present);
    copy_async_4(&own.keys, &args.forward.rows.first[all.row(query)].keys, present);
  }

  QueryRows<kDim, kReaderTile> rows;
  QueryTerms* terms;
};

template <int kDim>
constexpr int kKeyKernelBytes =
    2 * (SharedMatrix<kRowsOf<kDim>>::bytes(kDim) + Readers<kDim>::kBytes);

// A block's work on as many of a task's keys as it has rows.
template <int kDim, class Cores>
class KeyRows {
 public:
  static constexpr int kRows = kRowsOf<kDim>;

  __device__ __forceinline__ KeyRows(const AttentionGradient& args, const KeyTask& task, int first)
      : args_(args), shape_(args.forward.shape), task_(task), first_(first) {}

  __device__ __forceinline__ void differentiate() {
    const Queries queries(shape_, task_.first_reader, task_.readers);
    fetch(keys_, blockIdx.y);
    fetch(values_, shape_.kv_heads + blockIdx.y);
    buffer(0).fetch(args_, queries, 0);
#pragma unroll 1
    for (int tile = 0; tile * kReaderTile < queries.count; ++tile) {
      Cores::finish_copies();
      add(buffer(tile), [&] { buffer(tile + 1).fetch(args_, queries, (tile + 1) * kReaderTile); });
    }
    store(d_keys_, blockIdx.y, shape_.scale);
    store(d_values_, shape_.kv_heads + blockIdx.y, 1);
  }

 private:
  using Sums = Tiles<kColumnsOf<kDim>>;

  __device__ __forceinline__ Readers<kDim> buffer(int tile) const {
    return Readers<kDim>({memory_.next + tile % 2 * Readers<kDim>::kBytes});
  }

  // `head` counts the heads of keys, and then those of values.
  __device__ __forceinline__ int64_t offset_of(int key, int64_t head) const {
    return (task_.first_row + key) * shape_.width() + shape_.query_width() + head * shape_.head_dim;
  }

  __device__ __forceinline__ void fetch(SharedMatrix<kRows> into, int64_t head) const {
    fetch_rows<kDim, kThreadsOf<kDim>>(into, task_.keys - first_, shape_.head_dim, [&](int row) {
      return args_.forward.qkv + offset_of(min(first_ + row, task_.keys - 1), head);
    });
  }

  template <class FetchAhead>
  __device__ __forceinline__ void add(const Readers<kDim>& readers, const FetchAhead& fetch_ahead) {
    const SharedMatrix<kReaderTile> queries = readers.rows.queries;
    const SharedMatrix<kReaderTile> d_outs = readers.rows.d_outs;
    Tiles<kReaderTile> scores, d_scores;
    const auto multiply = [&] {
      Cores::template multiply_rows<kDim>(scores, keys_, queries);
      Cores::template multiply_rows<kDim>(d_scores, values_, d_outs);
    };
    Cores::overlap(multiply, fetch_ahead);
    Cores::finish(scores, d_scores);
#pragma unroll
    for (int i = 0; i < kReaderTile / 2; ++i) {
      const QueryTerms terms = readers.terms[column_in(i / 4, i % 4)];
      terms.weigh(task_.position + first_ + row_in_block(i % 4), shape_, scores[i / 4][i % 4],
                  d_scores[i / 4][i % 4]);
    }
    Cores::template add_weighted_rows<kColumnsOf<kDim>>(d_values_, scores,
                                                        own_columns<kDim>(d_outs));
    Cores::template add_weighted_rows<kColumnsOf<kDim>>(d_keys_, d_scores,
                                                        own_columns<kDim>(queries));
    Cores::finish(d_values_, d_keys_);
  }

  __device__ __forceinline__ void store(const Sums& sums, int64_t head, float factor) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first_ + row_in_block(2 * half);
      if (key >= task_.keys) continue;
      if (task_.partial < 0) {
        store_row<kDim>(args_.d_qkv + offset_of(key, head), shape_.head_dim, sums, half, factor);
      } else {
        const int64_t row = int64_t{task_.partial} * kKeyTaskKeys + key;
        store_row<kDim>(args_.partials + row * 2 * shape_.kv_width() + head * shape_.head_dim,
                        shape_.head_dim, sums, half, factor);
      }
    }
  }

  const AttentionGradient& args_;
  const AttentionShape& shape_;
  const KeyTask& task_;
  int first_;
  SharedMemory memory_;
  SharedMatrix<kRows> keys_ = memory_.matrix<kRows>(kDim);
  SharedMatrix<kRows> values_ = memory_.matrix<kRows>(kDim);
  Sums d_keys_ = {};
  Sums d_values_ = {};
};

template <int kDim, class Cores>
__global__ void __launch_bounds__(kThreadsOf<kDim>, 1)
    key_gradient_kernel(const __grid_constant__ AttentionGradient args) {
  if (!Cores::exist()) return;
  const KeyTask& task = args.key_tasks.first[blockIdx.x];  // A copy would cost registers.
#pragma unroll 1
  for (int first = 0; first < task.keys; first += kRowsOf<kDim>) {
    KeyRows<kDim, Cores>(args, task, first).differentiate();
    __syncthreads();
  }
}

// The grid is sums by their keys.
__global__ void __launch_bounds__(kSumThreads) sum_key_partials_kernel(AttentionGradient args) {
  const AttentionShape& shape = args.forward.shape;
  const KeySum sum = args.key_sums.first[blockIdx.x];
  const int key = blockIdx.y;
  if (key >= sum.keys) return;
  const int64_t width = 2 * shape.kv_width();
  uint16_t* to = args.d_qkv + (sum.first_row + key) * shape.width() + shape.query_width();
  for (int at = threadIdx.x * kQuad; at < width; at += kSumThreads * kQuad) {
    Quad total = {};
#pragma unroll 4
    for (int64_t partial = sum.first_partial; partial < sum.first_partial + sum.partials; ++partial)
      total = total + load_whole_quad(args.partials + (partial * kKeyTaskKeys + key) * width + at);
    store_whole_quad(to + at, total);
  }
}

}  // namespace
}  // namespace attention

int64_t backward_shared_bytes(const AttentionShape& shape) {
  using namespace attention;
  return for_head_size(shape, [&]<int kDim>() {
    return std::max(kQueryKernelBytes<kDim, WarpProducts<kWarpsOf<kDim>>>, kKeyKernelBytes<kDim>);
  });
}

void attend_backward(const AttentionGradient& args, Stream stream) {
  using namespace attention;
  for_whole_tasks<WarpProducts<kWarpsOf<kWideDim>>>(args.forward, [&]<int kDim, class Cores>() {
    const auto grid = [&](int64_t tasks) {
      return dim3(tasks, args.forward.shape.kv_heads, parts_of_head<kDim>(args.forward.shape));
    };
    launch(query_gradient_kernel<kDim, Cores>, grid(args.forward.whole.size), kThreadsOf<kDim>,
           kQueryKernelBytes<kDim, Cores>, stream, args);
    launch(key_gradient_kernel<kDim, Cores>, grid(args.key_tasks.size), kThreadsOf<kDim>,
           kKeyKernelBytes<kDim>, stream, args);
  });
  launch(sum_key_partials_kernel, dim3(args.key_sums.size, kKeyTaskKeys), kSumThreads, 0, stream,
         args);
}

}  // namespace samestep::cuda
