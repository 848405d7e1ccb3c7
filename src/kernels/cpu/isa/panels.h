#pragma once

#include <array>
#include <bit>

#include "kernels/cpu/isa/blocked_product.h"
#include "kernels/cpu/kernels.h"

// How a packed weight lies in memory.
namespace samestep::cpu::SAMESTEP_ISA {

// [panel][input][kPanel], or with pairs [panel][input / 2][kPanel]. Ranges begin on whole words.
template <class Stored>
struct Panels {
  static constexpr bool kPaired = kInputsPerWord<Stored> == 2;
  Stored* data;
  int64_t inputs;

  Stored* at(int64_t panel, int64_t input) const {
    constexpr int64_t kWord = kInputsPerWord<Stored>;
    return data + (panel * ceil_div(inputs, kWord) + input / kWord) * kPanel;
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

  // To and from [range.size][kPanel] floats, with one more row where that fills the last pair.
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

// For a weight that is not quantised.
template <class Body>
void with_panels(const PackedMatrix& weight, const Body& body) {
  if (weight.format == WeightFormat::kBfloat16) {
    body(Panels<Bf16Weight>{static_cast<Bf16Weight*>(weight.data), weight.inputs});
  } else {
    body(Panels<float>{static_cast<float*>(weight.data), weight.inputs});
  }
}

}  // namespace samestep::cpu::SAMESTEP_ISA
