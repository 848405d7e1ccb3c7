#include "kernels/cuda/attention.h"

#include <algorithm>
#include <cmath>

#include "kernels/cuda/device.cuh"

// A block attends for up to 8 queries that share their keys, over one split of the context. Runs of
// 256 keys are dealt to at most 16 splits in turn, so a grid made for the longest possible context
// wastes little on short ones. Runs and steps begin at fixed positions, whatever the tiles. A
// second kernel joins the splits in order.
//
// Both products run on tensor cores, since FP32 units fall behind memory with 8 or more queries to
// a key. Queries and weights go in as two BF16 terms each, which keeps 16 of their bits. Keys and
// values go straight from 16-byte loads into operands: the order of a head's values is free, as
// long as the queries and the results follow it.
namespace samestep::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kQueries = 8;
constexpr int kStepKeys = 16;
constexpr int kRunKeys = 256;
constexpr int kMostSplits = 16;
constexpr int kVector = 8;  // BF16 values in a load.
constexpr int64_t kMostScratch = (64 << 20) / sizeof(float);
constexpr int64_t kMostBlocksAcross = 65535;

// PageTable::words holds the rows, then the tiles.
struct alignas(16) PagedRow {
  int32_t slot, keys, first_tile, end_tile;
};

struct alignas(16) PagedTile {
  int32_t first_slot, position, count, unused;
};

static_assert(sizeof(PagedRow) == PageTable::kEntryBytes && sizeof(PagedTile) == sizeof(PagedRow));

// One launch's rows: as many as fit in the scratch buffer.
struct Slice {
  const PagedRow* rows;
  const PagedTile* tiles;
  const float* qkv;
  uint16_t* store;
  float* out;
  // [rows, heads, splits, head_dim + 2]: a weighted sum of values, its peak score, its total
  // weight.
  float* partials;
  int heads, kv_heads, head_dim, splits;
  float scale;

  __device__ int slot_size() const { return 2 * kv_heads * head_dim; }
  __device__ const float* projection(int64_t row) const {
    return qkv + row * (heads * head_dim + slot_size());
  }
  __device__ float* partial(int64_t row, int head, int split) const {
    return partials + ((row * heads + head) * splits + split) * (head_dim + 2);
  }
};

// A row's keys and values are adjacent in the projection, as they are in a slot.
__global__ void __launch_bounds__(kThreads) write_slots_kernel(Slice slice) {
  const int at = 2 * (blockIdx.y * kThreads + threadIdx.x);
  if (at >= slice.slot_size()) return;
  const float* from = slice.projection(blockIdx.x) + int64_t{slice.heads} * slice.head_dim;
  uint16_t* to = slice.store + int64_t{slice.rows[blockIdx.x].slot} * slice.slot_size();
  store(to + at, pack_bf16(from[at], from[at + 1]));
}

// A block's work.
struct Task {
  __device__ explicit Task(const Slice& slice) : row(slice.rows[blockIdx.z]) {
    const int group = slice.heads / slice.kv_heads;
    const int blocks_in_group = gridDim.x / slice.kv_heads;
    const int skipped = blockIdx.x % blocks_in_group * kQueries;
    kv_head = blockIdx.x / blocks_in_group;
    first_head = kv_head * group + skipped;
    queries = min(group - skipped, kQueries);
    begin_run(blockIdx.y * kRunKeys);
  }

  __device__ void begin_run(int first_key) {
    position = first_key;
    keys = min(row.keys - position, kRunKeys);
  }

  PagedRow row;
  int kv_head, first_head, queries, position, keys;
};

// Two values as a sum of two BF16 pairs.
struct Terms {
  __device__ Terms(float first, float second) : leading(pack_bf16(first, second)) {
    const float2 rounded = unpack_bf16(leading);
    rest = pack_bf16(first - rounded.x, second - rounded.y);
  }

  uint32_t leading, rest;
};

struct alignas(16) Words {
  uint32_t at[4];
};

// Heads are padded with zeros to kDim values.
template <int kDim>
struct Shared {
  int32_t slots[kRunKeys];
  // Each lane's operand for 16 values of the heads: 8 rows of leading terms, then 8 of the rest.
  Words queries[kDim / 16][kWarpSize];
  float peaks[kWarps][kQueries];
  float totals[kWarps][kQueries];
  float sums[kWarps][kQueries][kDim + 1];
};

// Each tile is looked at by one thread, where a search for each key would wait on memory often.
__device__ void find_slots(const Slice& slice, const Task& task, int32_t* slots) {
  for (int i = task.row.first_tile + threadIdx.x; i < task.row.end_tile; i += kThreads) {
    const PagedTile tile = slice.tiles[i];
    const int first = tile.position - task.position;
    const int end = min(first + tile.count, task.keys);
    for (int key = max(first, 0); key < end; ++key) slots[key] = tile.first_slot + key - first;
  }
}

template <int kDim>
__device__ void arrange_queries(const Slice& slice, const Task& task, Shared<kDim>& shared) {
  const int query = lane_index() / 4;
  const int size = query < task.queries ? slice.head_dim : 0;
  const int first = (task.first_head + query) * slice.head_dim;
  const float* row = slice.projection(blockIdx.z);
  const auto value = [&](int at) { return at < size ? row[first + at] : 0; };
#pragma unroll
  for (int i = 0; i < kDim / 16 / kWarps; ++i) {
    const int step = i * kWarps + warp_index();
    const int at = step / 2 * 32 + lane_index() % 4 * kVector + step % 2 * 4;
    const Terms a(value(at), value(at + 1));
    const Terms b(value(at + 2), value(at + 3));
    shared.queries[step][lane_index()] = {a.leading, a.rest, b.leading, b.rest};
  }
}

// Eight values of a head, with zeros past its end. kWhole says that its size is a multiple of 8.
template <bool kWhole>
__device__ __forceinline__ Words load_values(const uint16_t* head, int at, int size) {
  Words words = {};
  if constexpr (kWhole) {
    if (at < size) words = load<Words>(head + at);
  } else {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (at + i < size) words.at[i / 2] |= uint32_t{head[at + i]} << i % 2 * 16;
    }
  }
  return words;
}

// What lane 4r + c loads of a step's keys and values.
template <int kDim>
struct Step {
  // Of keys r and r + 8, eight values from 32i + 8c.
  Words keys[2][kDim / 32];
  // Of the keys that own_key names, eight values from 64i + 8r.
  Words values[4][kDim / 64];
};

// The keys of a step whose scores lane 4r + c is given, for query r.
__device__ int own_key(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

// Keys past the last repeat it, because a slot that was never written may hold a NaN.
template <int kDim, bool kWhole>
__device__ __forceinline__ Step<kDim> load_step(const Slice& slice, const Task& task,
                                                const int32_t* slots, int first_key) {
  const auto head_of = [&](int key, int head) {
    const int64_t slot = slots[min(first_key + key, task.keys - 1)];
    return slice.store + (slot * 2 * slice.kv_heads + head) * slice.head_dim;
  };
  const int r = lane_index() / 4;
  const int c = lane_index() % 4;
  Step<kDim> step;
#pragma unroll
  for (int key = 0; key < 2; ++key) {
    const uint16_t* head = head_of(r + 8 * key, task.kv_head);
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      step.keys[key][i] = load_values<kWhole>(head, 32 * i + kVector * c, slice.head_dim);
    }
  }
#pragma unroll
  for (int key = 0; key < 4; ++key) {
    const uint16_t* head = head_of(own_key(key), slice.kv_heads + task.kv_head);
#pragma unroll
    for (int i = 0; i < kDim / 64; ++i) {
      step.values[key][i] = load_values<kWhole>(head, 64 * i + kVector * r, slice.head_dim);
    }
  }
  return step;
}

template <int kDim>
__device__ __forceinline__ void score_keys(const Shared<kDim>& shared, const Step<kDim>& step,
                                           float (&scores)[4]) {
  float sums[2][4] = {};
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    const Words queries = shared.queries[i][lane_index()];
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const Words& words = step.keys[key][i / 2];
      const int word = i % 2 * 2;
      mma_bf16(sums[key], queries.at, words.at[word], words.at[word + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) scores[i] = sums[i / 2][i % 2] + sums[i / 2][i % 2 + 2];
}

__device__ uint32_t low_halves(uint32_t a, uint32_t b) { return (a & 0xFFFFU) | b << 16; }
__device__ uint32_t high_halves(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xFFFF0000U); }

// A warp's online softmax. Lane 4r + c follows the peak of query r, but holds sums of queries 2c
// and 2c + 1: with values as the rows of the product, none of its registers is padding.
template <int kDim>
class Accumulator {
 public:
  __device__ __forceinline__ void add(const float (&scores)[4], const Step<kDim>& step) {
    raise_peak(warp_max<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
    float weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = expf(scores[i] - peak_);
      total_ += weights[i];
    }
    const Terms early(weights[0], weights[1]);
    const Terms late(weights[2], weights[3]);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const auto word = [&](int key) { return step.values[key][i / 4].at[i % 4]; };
      const uint32_t values[4] = {low_halves(word(0), word(1)), high_halves(word(0), word(1)),
                                  low_halves(word(2), word(3)), high_halves(word(2), word(3))};
      mma_bf16(sums_[i], values, early.rest, late.rest);
      mma_bf16(sums_[i], values, early.leading, late.leading);
    }
  }

  __device__ __forceinline__ void publish(Shared<kDim>& shared) const {
    const int r = lane_index() / 4;
    const int c = lane_index() % 4;
    const float total = warp_sum<4>(total_);
    if (c == 0) {
      shared.peaks[warp_index()][r] = peak_;
      shared.totals[warp_index()][r] = total;
    }
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const int at = i / 4 * 64 + r * kVector + i % 4 * 2;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        shared.sums[warp_index()][2 * c + j % 2][at + j / 2] = sums_[i][j];
    }
  }

 private:
  __device__ __forceinline__ void raise_peak(float score) {
    const float peak = fmaxf(peak_, score);
    const float shrink = expf(peak_ - peak);
    peak_ = peak;
    total_ *= shrink;
    const int of_even = lane_index() % 4 * 8;
    const float by[2] = {__shfl_sync(kAllLanes, shrink, of_even),
                         __shfl_sync(kAllLanes, shrink, of_even + 4)};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sums_[i][j] *= by[j % 2];
    }
  }

  float peak_ = -INFINITY;
  float total_ = 0;  // Over this lane's own keys.
  float sums_[kDim / 16][4] = {};
};

// A warp that had no keys has a peak of -inf, and so no weight.
template <int kDim>
__device__ void join_warps(const Slice& slice, const Task& task, const Shared<kDim>& shared) {
  for (int query = warp_index(); query < task.queries; query += kWarps) {
    float peak = -INFINITY;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) peak = fmaxf(peak, shared.peaks[warp][query]);
    float weights[kWarps];
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      weights[warp] = expf(shared.peaks[warp][query] - peak);
      total = fmaf(weights[warp], shared.totals[warp][query], total);
    }
    float* partial = slice.partial(blockIdx.z, task.first_head + query, blockIdx.y);
    for (int at = lane_index(); at < slice.head_dim; at += kWarpSize) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        sum = fmaf(weights[warp], shared.sums[warp][query][at], sum);
      }
      partial[at] = sum;
    }
    if (lane_index() < 2) partial[slice.head_dim + lane_index()] = lane_index() == 0 ? peak : total;
  }
}

template <int kDim, bool kWhole>
__device__ __forceinline__ void attend_run(const Slice& slice, const Task& task,
                                           const Shared<kDim>& shared,
                                           Accumulator<kDim>& accumulator) {
#pragma unroll 1
  for (int key = warp_index() * kStepKeys; key < task.keys; key += kWarps * kStepKeys) {
    const Step<kDim> step = load_step<kDim, kWhole>(slice, task, shared.slots, key);
    __syncwarp();  // Or the compiler delays most loads until their use, and waits for each in turn.
    float scores[4];
    score_keys(shared, step, scores);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = key + own_key(i) < task.keys ? scores[i] * slice.scale : -INFINITY;
    }
    accumulator.add(scores, step);
  }
}

// Left to choose how many blocks run at once (0), the compiler spills the smallest form on sm_100.
template <int kDim, bool kWhole>
__global__ void __launch_bounds__(kThreads, kDim == 64 ? 4 : 0) attend_split_kernel(Slice slice) {
  Task task(slice);
  if (task.keys <= 0) return;
  auto& shared = static_shared<Shared<kDim>>();
  arrange_queries(slice, task, shared);
  Accumulator<kDim> accumulator;
#pragma unroll 1
  for (; task.keys > 0; task.begin_run(task.position + slice.splits * kRunKeys)) {
    find_slots(slice, task, shared.slots);
    __syncthreads();
    attend_run<kDim, kWhole>(slice, task, shared, accumulator);
    __syncthreads();  // Before the next run's slots replace these.
  }
  accumulator.publish(shared);
  __syncthreads();
  join_warps(slice, task, shared);
}

// A thread for each value of a head.
__global__ void join_splits_kernel(Slice slice) {
  const int head = blockIdx.x;
  const int64_t row = blockIdx.y;
  const int splits = min((slice.rows[row].keys - 1) / kRunKeys + 1, slice.splits);
  float peak = -INFINITY;
  for (int split = 0; split < splits; ++split) {
    peak = fmaxf(peak, slice.partial(row, head, split)[slice.head_dim]);
  }
  float sum = 0;
  float total = 0;
  for (int split = 0; split < splits; ++split) {
    const float* partial = slice.partial(row, head, split);
    const float weight = expf(partial[slice.head_dim] - peak);
    sum = fmaf(weight, partial[threadIdx.x], sum);
    total = fmaf(weight, partial[slice.head_dim + 1], total);
  }
  slice.out[(row * slice.heads + head) * slice.head_dim + threadIdx.x] = sum / total;
}

auto split_kernel_for(int64_t head_dim) {
  if (head_dim % kVector != 0) return attend_split_kernel<64, false>;
  if (head_dim <= 64) return attend_split_kernel<64, true>;
  return head_dim <= 128 ? attend_split_kernel<128, true> : attend_split_kernel<256, true>;
}

int64_t splits_for(int64_t longest) {
  return std::min<int64_t>(ceil_div(longest, kRunKeys), kMostSplits);
}

int64_t scratch_of_row(const AttentionShape& shape, int64_t longest) {
  return shape.heads * splits_for(longest) * (shape.head_dim + 2);
}

int64_t rows_in_slice(const AttentionShape& shape, int64_t longest, int64_t scratch_floats) {
  return std::clamp<int64_t>(scratch_floats / scratch_of_row(shape, longest), 1, kMostBlocksAcross);
}

Slice slice_from(const PagedAttention& args, int64_t row) {
  const AttentionShape& shape = args.shape;
  const auto* rows = reinterpret_cast<const PagedRow*>(args.pages);
  return {.rows = rows + row,
          .tiles = reinterpret_cast<const PagedTile*>(rows + args.rows),
          .qkv = args.qkv + row * shape.width(),
          .store = args.store,
          .out = args.out + row * shape.query_width(),
          .partials = args.scratch,
          .heads = static_cast<int>(shape.heads),
          .kv_heads = static_cast<int>(shape.kv_heads),
          .head_dim = static_cast<int>(shape.head_dim),
          .splits = static_cast<int>(splits_for(args.longest)),
          .scale = shape.scale};
}

}  // namespace

PageTable::PageTable(const AttentionLayout& layout)
    : words(4 * (layout.slots.size() + layout.tiles.size())), rows(std::ssize(layout.slots)) {
  const auto put = [&](int64_t entry, std::initializer_list<int64_t> fields) {
    std::copy(fields.begin(), fields.end(), words.begin() + 4 * entry);
  };
  for (const Segment& segment : layout.segments) {
    for (int64_t i = 0; i < segment.rows; ++i) {
      const int64_t row = segment.row + i;
      put(row, {layout.slots[row], segment.position + i + 1, segment.first_tile, segment.end_tile});
    }
    int64_t position = 0;
    for (int64_t i = segment.first_tile; i < segment.end_tile; ++i) {
      put(rows + i, {layout.tiles[i].index * kTileSlots, position, layout.tiles[i].count});
      position += layout.tiles[i].count;
    }
    longest = std::max(longest, segment.position + segment.rows);
  }
}

bool supports(const AttentionShape& shape) {
  return shape.head_dim <= (shape.head_dim % kVector == 0 ? 256 : 64);
}

int64_t attention_scratch(const AttentionShape& shape, int64_t rows, int64_t longest) {
  if (rows == 0) return 0;
  return std::min(rows, rows_in_slice(shape, longest, kMostScratch)) *
         scratch_of_row(shape, longest);
}

void attend(const PagedAttention& args, Stream stream) {
  if (args.rows == 0) return;
  const AttentionShape& shape = args.shape;
  const dim3 by_pair(args.rows, ceil_div(shape.kv_width(), kThreads));
  launch(write_slots_kernel, by_pair, kThreads, 0, stream, slice_from(args, 0));
  const int64_t most_rows = rows_in_slice(shape, args.longest, args.scratch_floats);
  for (int64_t row = 0; row < args.rows; row += most_rows) {
    const Slice slice = slice_from(args, row);
    const int64_t rows = std::min(most_rows, args.rows - row);
    const dim3 by_split(shape.kv_heads * ceil_div(shape.group(), kQueries), slice.splits, rows);
    launch(split_kernel_for(shape.head_dim), by_split, kThreads, 0, stream, slice);
    launch(join_splits_kernel, dim3(shape.heads, rows), shape.head_dim, 0, stream, slice);
  }
}

}  // namespace samestep::cuda
