#pragma once

#include <cstdint>

#include "core/types.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention_products.cuh"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/shared_matrix.cuh"

// What attention's forward and backward kernels share: how their tiles come and go.
namespace samestep::cuda::attention {

constexpr float kLog2E = 1.44269504F;

// Heads are padded with zeros to kDim values. A block makes at most 128 columns of a result, as
// more would not fit in registers, and wider heads take several blocks.
template <int kDim>
constexpr int kColumnsOf = kDim < 128 ? kDim : 128;
// Heads above 256 fill shared memory with a single buffer and few queries.
constexpr int kWideDim = 576;
template <int kDim>
constexpr int kWarpsOf = kDim == kWideDim ? 2
                         : kDim > 128     ? 4
                                          : 8;

template <int kDim>
int64_t parts_of_head(const AttentionShape& shape) {
  return ceil_div(shape.head_dim, int64_t{kColumnsOf<kDim>});
}

// Returns choose.operator()<kDim>() for the least kDim that holds a head.
template <class Choose>
auto for_head_size(const AttentionShape& shape, const Choose& choose) {
  if (shape.head_dim <= 64) return choose.template operator()<64>();
  if (shape.head_dim <= 128) return choose.template operator()<128>();
  if (shape.head_dim <= 256) return choose.template operator()<256>();
  return choose.template operator()<kWideDim>();
}

// Calls launch.operator()<kDim, Cores>() with the products of whole tasks.
template <class WideCores, class Launch>
void for_whole_tasks(const Attention& args, const Launch& launch) {
  for_head_size(args.shape, [&]<int kDim>() {
    if constexpr (kDim == kWideDim) {
      launch.template operator()<kDim, WideCores>();
    } else {
      args.uses_warpgroups ? launch.template operator()<kDim, WarpgroupProducts<kWarpsOf<kDim>>>()
                           : launch.template operator()<kDim, WarpProducts<kWarpsOf<kDim>>>();
    }
  });
}

// Hands out the block's dynamic shared memory.
struct SharedMemory {
  template <int kRows>
  __device__ __forceinline__ SharedMatrix<kRows> matrix(int columns) {
    const SharedMatrix<kRows> taken{next};
    next += SharedMatrix<kRows>::bytes(columns);
    return taken;
  }

  uint8_t* next = dynamic_shared<uint8_t>();
};

// Starts to copy `columns` values from row_of(row) into each row. Zeros stand for the other
// columns, and for rows from `rows` on, whose addresses are not read.
template <int kWidth, int kThreads, int kRows, class RowOf>
__device__ __forceinline__ void fetch_rows(SharedMatrix<kRows> into, int rows, int columns,
                                           RowOf&& row_of) {
  constexpr int kColumnsAtOnce = kWidth == kWideDim ? kLineValues : kWidth;
  constexpr int kRowChunks = kColumnsAtOnce / kChunkValues;
  constexpr int kRowsAtOnce = kThreads / kRowChunks;
  static_assert(kRows % kRowsAtOnce == 0);
#pragma unroll 2
  for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
    const int row = i * kRowsAtOnce + threadIdx.x / kRowChunks;
    const uint16_t* from = row_of(row);
#pragma unroll 1  // More would spill registers.
    for (int part = 0; part < kWidth / kColumnsAtOnce; ++part) {
      const int chunk = part * kRowChunks + threadIdx.x % kRowChunks;
      const bool inside = chunk * kChunkValues < columns;
      copy_async_16(into.chunk(row, chunk), from + (inside ? chunk * kChunkValues : 0),
                    inside && row < rows);
    }
  }
}

// The heads of some rows that share a key head, one row after another.
struct Queries {
  __device__ Queries(const AttentionShape& shape, int first_row, int rows)
      : group(static_cast<int>(shape.heads) / static_cast<int>(shape.kv_heads)),
        first_row(first_row),
        count(rows * group) {}

  // Queries past the last stand for it.
  __device__ int row(int query) const { return first_row + min(query, count - 1) / group; }
  __device__ int head(int query) const {
    return blockIdx.y * group + min(query, count - 1) % group;
  }

  // In a matrix of rows of `width` values, of which a head has `size`.
  template <class Value>
  __device__ Value* in(Value* matrix, int64_t width, int64_t size, int query) const {
    return matrix + row(query) * width + head(query) * size;
  }

  int group, first_row, count;
};

// Walks through a task's keys and values block by block, wherever they lie. Each lane of a warp
// finds two of a block's positions. The whole warp must make every call.
class Context {
 public:
  __device__ Context(const Attention& args, const QueryTask& task)
      : args_(args), end_key_(task.end_key), index_(task.first_run), run_(args.runs[index_]) {}

  __device__ __forceinline__ void advance_to(int first_key) {
    keys_ = end_key_ - first_key;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = min(first_key + half * kWarpSize + lane_index(), end_key_ - 1);
      while (key >= run_.end) run_ = args_.runs[++index_];
      places_[half] = key + run_.offset;
    }
  }

  // `head` counts the heads of keys, and then those of values. Keys past the task's last are zeros,
  // because a slot that was never written may hold a NaN.
  template <int kWidth, int kThreads>
  __device__ __forceinline__ void fetch(SharedMatrix<kBlockKeys> into, int64_t head,
                                        int column = 0) const {
    if (keys_ <= 0) return;
    const AttentionShape& shape = args_.shape;
    const bool is_cached = args_.store != nullptr;
    const uint16_t* first = (is_cached ? args_.store : args_.qkv + shape.query_width()) +
                            head * shape.head_dim + column;
    const auto stride = static_cast<int>(is_cached ? shape.stored_width() : shape.width());
    fetch_rows<kWidth, kThreads>(into, keys_, shape.head_dim - column, [&](int row) {
      const int place = __shfl_sync(kAllLanes, row < kWarpSize ? places_[0] : places_[1], row);
      return first + int64_t{place} * stride;
    });
  }

 private:
  static_assert(kBlockKeys == 2 * kWarpSize);

  const Attention& args_;
  int end_key_, index_;
  KeyRun run_;
  int keys_ = 0;  // From the block's first on.
  int places_[2] = {};
};

// Some columns of one head of a context. `head` counts the heads of keys, and then those of values.
template <int kWidth>
struct HeadPart {
  int head;
  int column = 0;
};

// Whether a query with so many keys up to its own sees this one.
__device__ __forceinline__ bool sees(int keys, int key, const AttentionShape& shape) {
  const auto age = static_cast<uint32_t>(keys - 1 - key);
  return age < (shape.window > 0 ? static_cast<uint32_t>(shape.window) : INT32_MAX);
}

// Those that this block works on.
__device__ __forceinline__ int key_head() { return static_cast<int>(blockIdx.y); }
__device__ __forceinline__ int value_head(const AttentionShape& shape) {
  return (shape.values_are_keys ? 0 : static_cast<int>(shape.kv_heads)) + key_head();
}

// Brings a task's context through shared memory, block by block, as two parts that are used in
// turn. With one buffer, each part travels while the other is in use. With two, the whole next
// block does, and warps meet only once in each.
template <class Cores, int kFirstWidth, int kSecondWidth>
class ContextStream {
 public:
  using Tile = SharedMatrix<kBlockKeys>;
  static constexpr int kBufferBytes = Tile::bytes(kFirstWidth + kSecondWidth);
  static constexpr int kBytes = Cores::kBuffers * kBufferBytes;

  __device__ __forceinline__ ContextStream(const Attention& args, const QueryTask& task,
                                           HeadPart<kFirstWidth> first,
                                           HeadPart<kSecondWidth> second, uint8_t* memory)
      : context_(args, task), first_(first), second_(second), memory_(memory) {
    fetch_block(task.first_key);
  }

  // Each block takes these three calls in turn. The first also waits for any other copies.
  __device__ __forceinline__ Tile await_first() const {
    Cores::finish_copies();
    return {memory_ + offset_};
  }

  __device__ __forceinline__ void fetch_ahead(int next_key) {
    if (Cores::kBuffers == 1) return fetch(second_, second_at(0));
    offset_ = kBufferBytes - offset_;
    fetch_block(next_key);
  }

  __device__ __forceinline__ Tile await_second(int next_key) {
    if (Cores::kBuffers == 2) return second_at(kBufferBytes - offset_);
    Cores::finish_copies();
    fetch_block(next_key);
    return second_at(0);
  }

 private:
  __device__ __forceinline__ Tile second_at(int offset) const {
    return {memory_ + offset + Tile::bytes(kFirstWidth)};
  }

  __device__ __forceinline__ void fetch_block(int first_key) {
    context_.advance_to(first_key);
    fetch(first_, {memory_ + offset_});
    if (Cores::kBuffers == 2) fetch(second_, second_at(offset_));
  }

  template <int kWidth>
  __device__ __forceinline__ void fetch(HeadPart<kWidth> part, Tile into) const {
    context_.fetch<kWidth, Cores::kWarps * kWarpSize>(into, part.head, part.column);
  }

  Context context_;
  HeadPart<kFirstWidth> first_;
  HeadPart<kSecondWidth> second_;
  uint8_t* memory_;
  int offset_ = 0;  // Of the buffer that was fetched into last.
};

// The first column of a head that this block stores.
template <int kDim>
__device__ __forceinline__ int first_own_column() {
  return kDim == kColumnsOf<kDim> ? 0 : blockIdx.z * kColumnsOf<kDim>;
}

// The first that it computes. The last part of a wide head begins early, so as to end within it.
template <int kDim>
__device__ __forceinline__ int first_column() {
  const int own = first_own_column<kDim>();
  return kDim == kWideDim ? min(own, kDim - kColumnsOf<kDim>) : own;
}

// Stores this lane's part of row r, or if `half` is 1 of row r + 8.
template <int kDim, class Value>
__device__ __forceinline__ void store_row(Value* head, int64_t head_dim,
                                          const Tiles<kColumnsOf<kDim>>& sums, int half,
                                          float factor) {
#pragma unroll
  for (int tile = 0; tile < kColumnsOf<kDim> / 8; ++tile) {
    const int column = first_column<kDim>() + column_in(tile, 0);
    if (column >= head_dim || (kDim == kWideDim && column < first_own_column<kDim>())) continue;
    store_two(head + column, sums[tile][2 * half] * factor, sums[tile][2 * half + 1] * factor);
  }
}

}  // namespace samestep::cuda::attention
