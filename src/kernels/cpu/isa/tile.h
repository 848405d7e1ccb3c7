#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/cpu/isa/simd.h"

// The register tile behind every product: a few rows by one panel of columns.
namespace samestep::cpu::SAMESTEP_ISA {

constexpr int64_t kPanel = 2 * kLanes;
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int64_t kTileRows = 12;  // 24 sums in 32 registers.
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int64_t kTileRows = 6;  // 12 sums in 16 registers.
#else
constexpr int64_t kTileRows = 2;
#endif

// One row of a panel. In BF16, columns j and j + kLanes share a 32-bit word, so that one load, a
// shift and a mask widen the whole row.
struct PanelRow {
  Vec low;
  Vec high;
};

enum class Bf16 : uint16_t {};
static_assert(std::endian::native == std::endian::little);

SAMESTEP_INLINE PanelRow load_row(const float* from) {
  return {Vec::loadu(from), Vec::loadu(from + kLanes)};
}

SAMESTEP_INLINE PanelRow load_row(const Bf16* from) {
  const Bits words = Bits::loadu(from);
  return {from_bits(words << Bits(16)), from_bits(high_halves(words))};
}

SAMESTEP_INLINE PanelRow load_row(const float* from, int64_t count) {
  return {load(from, count), load(from + kLanes, count - kLanes)};
}

SAMESTEP_INLINE void store_row(const PanelRow& row, float* to) {
  row.low.store(to);
  row.high.store(to + kLanes);
}

SAMESTEP_INLINE Bits round_to_pairs(Vec low, Vec high) {
  return ((bits_of(round_to_bf16(low)) >> Bits(16)) & Bits(0xffff)) | bits_of(round_to_bf16(high));
}

SAMESTEP_INLINE void store_row(const PanelRow& row, Bf16* to) {
  round_to_pairs(row.low, row.high).store(to);
}

SAMESTEP_INLINE void store_row(const PanelRow& row, float* to, int64_t count) {
  store(row.low, to, count);
  store(row.high, to + kLanes, count - kLanes);
}

SAMESTEP_INLINE PanelRow operator+(const PanelRow& a, const PanelRow& b) {
  return {a.low + b.low, a.high + b.high};
}

SAMESTEP_INLINE PanelRow operator*(const PanelRow& a, const PanelRow& b) {
  return {a.low * b.low, a.high * b.high};
}

// The BF16 values of two consecutive inputs, the earlier in the low half.
enum class Bf16Pair : uint32_t {};

template <class Stored>
constexpr int64_t kInputsPerWord = std::is_same_v<Stored, Bf16Pair> ? 2 : 1;

#ifdef __AVX512BF16__
// One instruction multiplies a pair by a pair, and adds both products to an FP32 sum.
using Bf16Weight = Bf16Pair;

struct PairRow {
  __m512i low;
  __m512i high;
};

SAMESTEP_INLINE PairRow load_row(const Bf16Pair* from) {
  return {_mm512_loadu_si512(from), _mm512_loadu_si512(from + kLanes)};
}

SAMESTEP_INLINE Vec fma(Vec left, __m512i right, Vec sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)(__m512)left, (__m512bh)right);
}
#else
using Bf16Weight = Bf16;
#endif

constexpr int64_t place_in_bf16_row(int64_t column) {
  return column % kLanes * 2 + column / kLanes;
}

inline float get_column(const float* row, int64_t column) { return row[column]; }
inline float get_column(const Bf16* row, int64_t column) {
  return std::bit_cast<float>(static_cast<uint32_t>(row[place_in_bf16_row(column)]) << 16);
}

// The value is already rounded.
inline void set_column(float* row, int64_t column, float value) { row[column] = value; }
inline void set_column(Bf16* row, int64_t column, float value) {
  row[place_in_bf16_row(column)] = static_cast<Bf16>(std::bit_cast<uint32_t>(value) >> 16);
}

// Calls body with `data` as a pointer to the type that it stores.
template <class Body>
SAMESTEP_INLINE void with_stored_type(Precision precision, void* data, const Body& body) {
  if (precision == Precision::kBfloat16) {
    body(static_cast<Bf16*>(data));
  } else {
    body(static_cast<float*>(data));
  }
}

// Each sum is one ascending chain of FMAs, so the tile's height never shows in a result.
template <int64_t Rows>
struct Tile {
  std::array<PanelRow, Rows> sums;

  SAMESTEP_INLINE Tile() {
    for_rows([](int64_t, PanelRow& sum) { sum = {Vec(0), Vec(0)}; });
  }

  template <class Body>
  SAMESTEP_INLINE void for_rows(const Body& body) {
#pragma GCC unroll 16
    for (int64_t row = 0; row < Rows; ++row) body(row, sums[row]);
  }

  // With a PairRow on the right, the left's words are pairs too.
  template <class Row>
  SAMESTEP_INLINE void add_product(const float* column, int64_t row_stride, const Row& right) {
#pragma GCC unroll 16
    for (int64_t row = 0; row < Rows; ++row) {
      const Vec left(column[row * row_stride]);
      sums[row] = {fma(left, right.low, sums[row].low), fma(left, right.high, sums[row].high)};
    }
  }
};

// Calls body with `rows`, from 1 to kTileRows, as a compile-time constant.
template <int64_t Rows = kTileRows, class Body>
SAMESTEP_INLINE void with_tile_rows(int64_t rows, const Body& body) {
  if (rows == Rows) {
    body(std::integral_constant<int64_t, Rows>());
  } else if constexpr (Rows > 1) {
    with_tile_rows<Rows - 1>(rows, body);
  }
}

}  // namespace samestep::cpu::SAMESTEP_ISA
