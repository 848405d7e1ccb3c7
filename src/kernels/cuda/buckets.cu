#include "kernels/cuda/buckets.h"

#include <algorithm>
#include <utility>

#include "core/types.h"
#include "kernels/cuda/device.cuh"

namespace samestep::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
// A block sorts one chunk of the choices. Decoding mostly has one, and then needs one launch.
constexpr int64_t kLeastChunk = 2048;
constexpr int64_t kMostChunks = 64;

constexpr int64_t count_of(const Choices& choices) { return choices.tokens * choices.top_k; }

// Visits the warp's share of the block's chunk in order, with all lanes together. Those that have
// no choice of a held expert get an expert of -1.
template <class Visit>
__device__ void for_each_choice(const Choices& choices, Visit visit) {
  const int64_t share = ceil_div(count_of(choices), int64_t{gridDim.x} * kWarps);
  const int64_t begin = (blockIdx.x * kWarps + warp_index()) * share;
  const int64_t end = min(begin + share, count_of(choices));
  for (int64_t first = begin; first < end; first += kWarpSize) {
    const int64_t choice = first + lane_index();
    const int64_t expert = choice < end ? choices.ids[choice] - choices.first_id : -1;
    const bool held = expert >= 0 && expert < choices.experts;
    visit(static_cast<int>(choice), held ? static_cast<int>(expert) : -1);
  }
}

// Fills counts[kWarps, experts].
__device__ void count_by_warp(const Choices& choices, int* counts) {
  for (int64_t i = threadIdx.x; i < kWarps * choices.experts; i += kThreads) counts[i] = 0;
  __syncthreads();
  for_each_choice(choices, [&](int /*choice*/, int expert) {
    if (expert >= 0) atomicAdd(&counts[warp_index() * choices.experts + expert], 1);
  });
  __syncthreads();
}

// Replaces each warp's count of an expert with the sum of those before it, and returns their total.
__device__ int accumulate_warps(int* counts, int64_t experts, int64_t expert) {
  int total = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    const int count = counts[warp * experts + expert];
    counts[warp * experts + expert] = total;
    total += count;
  }
  return total;
}

__global__ void __launch_bounds__(kThreads) count_chunks(Choices choices, int* chunk_counts) {
  int* counts = dynamic_shared<int>();
  count_by_warp(choices, counts);
  for (int64_t expert = threadIdx.x; expert < choices.experts; expert += kThreads) {
    chunk_counts[blockIdx.x * choices.experts + expert] =
        accumulate_warps(counts, choices.experts, expert);
  }
}

// Returns `total` plus the values of the threads before this one, and adds all values to `total`.
__device__ int block_prefix(int value, int& total) {
  auto& by_warp = static_shared<int[kWarps]>();
  int through = value;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_index() >= distance) through += below;
  }
  if (lane_index() == kWarpSize - 1) by_warp[warp_index()] = through;
  __syncthreads();
  int before = total + through - value;
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < warp_index()) before += by_warp[warp];
    total += by_warp[warp];
  }
  __syncthreads();
  return before;
}

// Turns each warp's counts into the rows at which it starts. The first block also lists the tiles.
__device__ void lay_out(int tile_rows, const Buckets& buckets, const int* chunk_counts,
                        int* counts) {
  const int experts = buckets.experts;
  int all_rows = 0;
  int all_tiles = 0;
  for (int first = 0; first < experts; first += kThreads) {
    const int expert = first + static_cast<int>(threadIdx.x);
    int rows = 0;
    int in_earlier_chunks = 0;
    if (expert < experts) {
      const int own = accumulate_warps(counts, experts, expert);
      for (unsigned chunk = 0; chunk < gridDim.x; ++chunk) {
        if (chunk == blockIdx.x) in_earlier_chunks = rows;
        rows += chunk == blockIdx.x ? own : chunk_counts[chunk * experts + expert];
      }
    }
    const int first_row = block_prefix(rows, all_rows);
    int tile = block_prefix((rows + tile_rows - 1) / tile_rows, all_tiles);
    for (int warp = 0; warp < kWarps && expert < experts; ++warp) {
      counts[warp * experts + expert] += first_row + in_earlier_chunks;
    }
    if (blockIdx.x == 0 && expert < experts) buckets.starts[expert] = first_row;
    for (int row = 0; row < rows && blockIdx.x == 0; row += tile_rows) {
      buckets.tiles[tile++] = {expert, first_row + row, min(tile_rows, rows - row)};
    }
  }
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  buckets.starts[experts] = all_rows;
  *buckets.tile_count = all_tiles;
}

__global__ void __launch_bounds__(kThreads)
    place_choices(Choices choices, Buckets buckets, const int* chunk_counts) {
  wait_for_earlier_kernels();
  int* counts = dynamic_shared<int>();
  count_by_warp(choices, counts);
  lay_out(static_cast<int>(choices.tile_rows), buckets, chunk_counts, counts);
  __syncthreads();
  int* next_rows = counts + warp_index() * choices.experts;
  for_each_choice(choices, [&](int choice, int expert) {
    const uint32_t alike = __match_any_sync(kAllLanes, expert);
    const int ahead = __popc(alike & ((1U << lane_index()) - 1));
    if (expert >= 0) {
      const int row = next_rows[expert] + ahead;
      buckets.choices[row] = choice;
      buckets.tokens[row] = choice / static_cast<int>(choices.top_k);
      buckets.rows[choice] = row;
    }
    __syncwarp();
    if (expert >= 0 && ahead == 0) next_rows[expert] += __popc(alike);
    __syncwarp();
  });
}

// Where each array begins in the scratch, in bytes.
struct ScratchLayout {
  explicit ScratchLayout(const Choices& sizes)
      : most_tiles(std::min(sizes.most_rows, sizes.most_rows / sizes.tile_rows + sizes.experts)),
        tiles(take<RowTile>(most_tiles)),
        rows(take<int64_t>(count_of(sizes))),
        tile_count(take<int>(1)),
        starts(take<int>(sizes.experts + 1)),
        choices(take<int>(sizes.most_rows)),
        tokens(take<int>(sizes.most_rows)),
        chunk_counts(take<int>(kMostChunks * sizes.experts)) {}

  template <class T>
  int64_t take(int64_t count) {
    return std::exchange(bytes, bytes + count * static_cast<int64_t>(sizeof(T)));
  }

  int64_t bytes = 0;
  int64_t most_tiles, tiles, rows, tile_count, starts, choices, tokens, chunk_counts;
};

}  // namespace

int64_t scratch_bytes(const Choices& choices) { return ScratchLayout(choices).bytes; }

Buckets sort_choices(const Choices& choices, void* scratch, Stream stream) {
  const ScratchLayout layout(choices);
  const auto at = [&](int64_t offset) -> void* { return static_cast<char*>(scratch) + offset; };
  const auto ints = [&](int64_t offset) { return static_cast<int*>(at(offset)); };
  const Buckets buckets{static_cast<int>(choices.experts),
                        static_cast<int>(layout.most_tiles),
                        static_cast<RowTile*>(at(layout.tiles)),
                        ints(layout.tile_count),
                        ints(layout.starts),
                        ints(layout.choices),
                        ints(layout.tokens),
                        static_cast<int64_t*>(at(layout.rows))};
  int* chunk_counts = ints(layout.chunk_counts);
  const int64_t chunks =
      std::clamp<int64_t>(ceil_div(count_of(choices), kLeastChunk), 1, kMostChunks);
  const size_t shared_bytes = kWarps * choices.experts * sizeof(int);
  if (chunks > 1)
    launch(count_chunks, chunks, kThreads, shared_bytes, stream, choices, chunk_counts);
  launch_early(place_choices, chunks, kThreads, shared_bytes, stream, choices, buckets,
               chunk_counts);
  return buckets;
}

}  // namespace samestep::cuda
