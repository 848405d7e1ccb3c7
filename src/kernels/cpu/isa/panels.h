#pragma once

#include <array>
#include <bit>

#include "kernels/cpu/isa/blocked_product.h"
#include "kernels/cpu/kernels.h"

// How a packed weight lies in memory.
namespace samestep::cpu::SAMESTEP_ISA {

// [panel][input][kPanel], or with pairs [panel][input / 2][kPanel]. Ranges begin on whole words.
// BF16 values and 8-bit codes are followed by zeros, up to a whole instruction's inputs.
template <class Stored>
struct Panels {
  static constexpr bool kPaired = kInputsPerWord<Stored> == 2;
  static constexpr int64_t kStep = kPaired || std::is_same_v<Stored, E4m3> ? kPairStep : 1;
  static constexpr int64_t kInputBytes = kPanel * sizeof(Stored) / kInputsPerWord<Stored>;
  Stored* data;
  int64_t inputs;

  Stored* at(int64_t panel, int64_t input) const {
    return data + (panel * round_up(inputs, kStep) + input) / kInputsPerWord<Stored> * kPanel;
  }

  // What one of several tiles prefetches of a block of inputs.
  Lookahead share_of_block(int64_t panel, Range block, int64_t tile, int64_t tiles) const {
    const int64_t stride = ceil_div(kInputBytes, tiles);
    return {reinterpret_cast<const char*>(at(panel, block.begin)) + tile * block.size * stride,
            stride};
  }

  // The same for the transposed matrix, whose blocks are of outputs.
  Lookahead square_of_block(int64_t panel, Range block, int64_t tile) const {
    const Stored* square = at(block.begin / kPanel + tile % (block.size / kPanel), panel * kPanel);
    return {reinterpret_cast<const char*>(square), ceil_div(kPanel * kInputBytes, block.size)};
  }

  // In a stack of matrices of this shape.
  Panels matrix(int64_t index, const PackedMatrix& shape) const {
    return {at(index * ceil_div(shape.outputs, kPanel), 0), inputs};
  }

  float get(int64_t panel, int64_t input, int64_t column) const {
    if constexpr (kPaired) {
      const auto word = static_cast<uint32_t>(at(panel, input)[column]);
      return std::bit_cast<float>(input % 2 == 0 ? word << 16 : word & 0xffff0000);
    } else {
      return get_column(at(panel, input), column);
    }
  }

  // To [range.size][kPanel] floats, for whole words.
  void widen(int64_t panel, Range range, float* to) const {
    const Stored* from = at(panel, range.begin);
    for (int64_t k = 0; k < range.size; k += kInputsPerWord<Stored>, from += kPanel) {
      if constexpr (kPaired) {
        for (const int64_t half : {int64_t{0}, kLanes}) {
          const Bits words = Bits::loadu(from + half);
          from_bits(words << Bits(16)).store(to + k * kPanel + half);
          from_bits(high_halves(words)).store(to + (k + 1) * kPanel + half);
        }
      } else {
        store_row(load_row(from), to + k * kPanel);
      }
    }
  }

  // From such floats.
  void narrow(int64_t panel, Range range, const float* from) const {
    Stored* to = at(panel, range.begin);
    for (int64_t k = 0; k < range.size; k += kInputsPerWord<Stored>, to += kPanel) {
      if constexpr (kPaired) {
        for (const int64_t half : {int64_t{0}, kLanes}) {
          const float* first = from + k * kPanel + half;
          round_to_pairs(Vec::loadu(first), Vec::loadu(first + kPanel)).store(to + half);
        }
      } else {
        store_row(load_row(from + k * kPanel), to);
      }
    }
  }
};

template <class Stored>
Panels<Stored> panels_of(const PackedMatrix& weight) {
  return {static_cast<Stored*>(weight.data), weight.inputs};
}

// For a weight that is not quantised.
template <class Body>
void with_panels(const PackedMatrix& weight, const Body& body) {
  if (weight.format == WeightFormat::kBfloat16) {
    body(panels_of<Bf16Weight>(weight));
  } else {
    body(panels_of<float>(weight));
  }
}

}  // namespace samestep::cpu::SAMESTEP_ISA
