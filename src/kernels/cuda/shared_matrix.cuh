#pragma once

#include <cstdint>

#include "kernels/cuda/device.cuh"

// How products and attention lay their factors out in shared memory, and load them for an MMA.
namespace samestep::cuda {

constexpr int kChunkBytes = 16;  // What one copy moves, and one row of an ldmatrix.
constexpr int kChunkValues = kChunkBytes / 2;
constexpr int kChunks = 8;  // In a line.
constexpr int kLineBytes = kChunks * kChunkBytes;
constexpr int kLineValues = kChunks * kChunkValues;

// Where a chunk lies among lines. Tensor cores read the same chunk of 8 lines at once, and the XOR
// spreads those over all banks. The PTX manual calls this the 128-byte swizzle.
__device__ __forceinline__ int chunk_offset(int line, int chunk) {
  return line * kLineBytes + (chunk ^ (line & (kChunks - 1))) * kChunkBytes;
}

// Rows of 16-bit values, in panels of kRows lines. Each panel holds 64 of the columns.
template <int kRows>
struct SharedMatrix {
  static constexpr int kPanelBytes = kRows * kLineBytes;
  static constexpr int bytes(int columns) { return columns / kLineValues * kPanelBytes; }

  __device__ __forceinline__ uint8_t* chunk(int row, int chunk) const {
    const int offset = chunk / kChunks * kPanelBytes + chunk_offset(row, chunk % kChunks);
    return first + offset;
  }

  // These load the 16 x 16 values from `row` and `column`, which are multiples of 16. The MMA sums
  // along the columns, or if kTransposed along the rows.
  template <bool kTransposed = false>
  __device__ __forceinline__ void load_first(uint32_t (&a)[4], int row, int column) const {
    if (kTransposed) return load_matrices_transposed(a, across_then_down(row, column));
    load_matrices(a, down_then_across(row, column));
  }

  // The second factors of two MMAs: b[0] and b[1], then b[2] and b[3].
  template <bool kTransposed = false>
  __device__ __forceinline__ void load_second(uint32_t (&b)[4], int row, int column) const {
    if (kTransposed) return load_matrices_transposed(b, down_then_across(row, column));
    load_matrices(b, across_then_down(row, column));
  }

  // Names the rows from `row` on for a warpgroup MMA: their address, the distance between panels,
  // that between groups of 8 lines, and the swizzle. Addresses and distances count chunks, so
  // adding to a descriptor moves it by as many.
  template <bool kTransposed = false>
  __device__ __forceinline__ uint64_t descriptor(int row) const {
    constexpr uint64_t kLeadingOffset = uint64_t{kTransposed ? kRows * kChunks : 1} << 16;
    constexpr uint64_t kGroupStride = uint64_t{8} * kChunks << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    const uint32_t address = (shared_address(first) & 0x3FFFF) / kChunkBytes + row * kChunks;
    return address | kLeadingOffset | kGroupStride | kSwizzle128;
  }

  // What moves a descriptor to this column.
  static constexpr int step(int column) {
    return column / kLineValues * kRows * kChunks + column % kLineValues / kChunkValues;
  }

  uint8_t* first;

 private:
  // The orders in which an ldmatrix can take the four quarters.
  __device__ __forceinline__ const uint8_t* down_then_across(int row, int column) const {
    return at(row, column, chunk_offset(lane_index() % 16, lane_index() / 16));
  }
  __device__ __forceinline__ const uint8_t* across_then_down(int row, int column) const {
    const int lane = lane_index();
    return at(row, column, chunk_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2));
  }

  // The same as `chunk`, arranged so that all but four addresses differ by constants.
  __device__ __forceinline__ const uint8_t* at(int row, int column, int of_lane) const {
    const int corner = column / kLineValues * kPanelBytes + row * kLineBytes;
    return first + corner + (of_lane ^ column % kLineValues * 2);
  }
};

}  // namespace samestep::cuda
