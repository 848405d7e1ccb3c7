#pragma once

#include "core/interval.h"
#include "kernels/cpu/isa/simd.h"

// Some columns of a recurrent layer's state. Columns never mix, so a panel can go through a whole
// sequence while it stays in the first cache, and no sum runs across a vector's lanes.
namespace samestep::cpu::SAMESTEP_ISA {

constexpr int64_t kStripVectors = 4;
constexpr int64_t kStripColumns = kStripVectors * kLanes;

template <class Body>
SAMESTEP_INLINE void for_each_of_strip(const Body& body) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < kStripVectors; ++i) body(i, i * kLanes);
}

// A value for each of a panel's columns, in registers. Those past the matrix's edge are zero.
struct Strip {
  template <class Of>
  SAMESTEP_INLINE static Strip of(const Of& vector_of) {
    return {{vector_of(0, 0), vector_of(1, kLanes), vector_of(2, 2 * kLanes),
             vector_of(3, 3 * kLanes)}};
  }
  SAMESTEP_INLINE static Strip zero() {
    return of([](int64_t, int64_t) { return Vec(0); });
  }
  SAMESTEP_INLINE static Strip load(const float* row, Interval columns) {
    return of([&](int64_t, int64_t at) {
      return SAMESTEP_ISA::load(row + columns.begin + at, columns.size - at);
    });
  }

  SAMESTEP_INLINE void store(float* row, Interval columns) const {
    for_each_of_strip([&](int64_t i, int64_t at) {
      SAMESTEP_ISA::store(vectors[i], row + columns.begin + at, columns.size - at);
    });
  }
  SAMESTEP_INLINE void add_to(float* row, Interval columns) const {
    (load(row, columns) + *this).store(row, columns);
  }

  SAMESTEP_INLINE Strip operator+(const Strip& other) const {
    return of([&](int64_t i, int64_t) { return vectors[i] + other.vectors[i]; });
  }
  SAMESTEP_INLINE Strip operator*(float factor) const {
    return of([&](int64_t i, int64_t) { return vectors[i] * Vec(factor); });
  }
  SAMESTEP_INLINE float dot(const Strip& other) const {
    Vec sum(0);
    for_each_of_strip([&](int64_t i, int64_t) { sum = fma(vectors[i], other.vectors[i], sum); });
    return sum_lanes(sum);
  }

  std::array<Vec, kStripVectors> vectors;
};

// A view of S, which is [rows][kStripColumns].
struct StatePanel {
  int64_t size() const { return rows * kStripColumns; }

  void clear() const { std::fill_n(data, size(), 0.0F); }
  // To and from a matrix of so many columns.
  void load(const float* from, int64_t columns) const {
    for (int64_t i = 0; i < rows; ++i)
      Strip::load(from + i * columns, {0, columns}).store(row(i), {0, kStripColumns});
  }
  void save(float* to, int64_t columns) const {
    for (int64_t i = 0; i < rows; ++i) std::copy_n(row(i), columns, to + i * columns);
  }
  void add(const StatePanel& other) const {
    for (int64_t i = 0; i < size(); ++i) data[i] += other.data[i];
  }
  float dot(const StatePanel& other) const { return SAMESTEP_ISA::dot(data, other.data, size()); }

  // x^T S
  SAMESTEP_INLINE Strip read(const float* x) const {
    Strip sums = Strip::zero();
    for (int64_t i = 0; i < rows; ++i) {
      for_each_of_strip([&](int64_t j, int64_t at) {
        sums.vectors[j] = fma(Vec::loadu(row(i) + at), Vec(x[i]), sums.vectors[j]);
      });
    }
    return sums;
  }

  // S = decay S + x by^T. Returns y^T S, or zero if y is null.
  SAMESTEP_INLINE Strip update(float decay, const float* x, Strip by,
                               const float* y = nullptr) const {
    Strip sums = Strip::zero();
    for (float *line = data, *end = data + size(); line < end; line += kStripColumns) {
      const Vec weight(*x++);
      const Vec reader(y != nullptr ? *y++ : 0);
      for_each_of_strip([&](int64_t j, int64_t at) {
        const Vec state = fma(by.vectors[j], weight, Vec::loadu(line + at) * Vec(decay));
        state.store(line + at);
        if (y != nullptr) sums.vectors[j] = fma(state, reader, sums.vectors[j]);
      });
    }
    return sums;
  }

  float* row(int64_t index) const { return data + index * kStripColumns; }

  float* data;
  int64_t rows;
};

}  // namespace samestep::cpu::SAMESTEP_ISA
