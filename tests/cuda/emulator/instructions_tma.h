#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "emulator/emulator.h"
#include "emulator/tma.h"

// The twin of instructions_tma.cuh in kernels/cuda.
namespace samestep::cuda {

struct TensorMap {
  const uint16_t* values;
  int64_t rows, columns, stride;
  int box_rows;
};

// The limits are those of cuTensorMapEncodeTiled.
inline TensorMap tensor_map(const void* values, int64_t rows, int64_t columns, int64_t stride,
                            int box_rows) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(values) % 16 == 0 && stride % 8 == 0;
  if (!is_aligned || rows < 1 || columns < 1 || stride < columns || box_rows < 1 || box_rows > 256)
    throw emulator::Fault("The driver would refuse this tensor map");
  return {static_cast<const uint16_t*>(values), rows, columns, stride, box_rows};
}

using emulator::Barrier;
using emulator::init_barrier;
using emulator::wait_for_phase;

inline void arrive(Barrier* barrier) { emulator::arrive(barrier, 0); }
inline void arrive_expecting(Barrier* barrier, int bytes) { emulator::arrive(barrier, bytes); }

inline void copy_box(void* to, const TensorMap& map, int row, int column, Barrier* barrier) {
  if (column % 8 != 0) emulator::fail("a misaligned box");
  std::vector<emulator::Line> lines(map.box_rows);
  const int64_t end_row = std::min<int64_t>(row + map.box_rows, map.rows);
  const int64_t end_column = std::min<int64_t>(column + 64, map.columns);
  for (int64_t i = std::max(row, 0); i < end_row; ++i) {
    for (int64_t j = std::max(column, 0); j < end_column; ++j)
      lines[i - row][j - column] = map.values[i * map.stride + j];
  }
  emulator::start_box(to, std::move(lines), barrier);
}

inline void prefetch_box(const TensorMap& /*map*/, int /*row*/, int /*column*/) {}
inline void prefetch_map(const TensorMap& /*map*/) {}

template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}

}  // namespace samestep::cuda
