#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/isa/simd.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/threads.h"

namespace samestep::cpu::SAMESTEP_ISA {
namespace {

constexpr int64_t kBlock = 4096;

// The parts depend on the size alone, so the sum is the same on any number of threads.
double sum_of_squares(const float* values, int64_t size) {
  constexpr int64_t kMostParts = 256;
  const int64_t part_size = round_up(ceil_div(size + 1, kMostParts), 4 * kBlock);
  std::array<double, kMostParts> parts{};
  run_tasks(ceil_div(size, part_size), [&](int64_t part) {
    const int64_t end = std::min(size, (part + 1) * part_size);
    double sum = 0;
    for (int64_t at = part * part_size; at < end; at += kBlock) {
      sum += dot(values + at, values + at, std::min(kBlock, end - at));
    }
    parts[part] = sum;
  });
  double total = 0;
  for (const double part : parts) total += part;
  return total;
}

Vec splat(double value) { return Vec(static_cast<float>(value)); }

using Shorts [[gnu::vector_size(kLanes * sizeof(int16_t))]] = int16_t;
using Ints [[gnu::vector_size(kLanes * sizeof(int32_t))]] = int32_t;
constexpr int32_t kTie = 1 << 15;

SAMESTEP_INLINE Vec join(Vec weight, const int16_t* distances, Vec mean_square, int64_t count) {
  Shorts shorts{};
  std::memcpy(&shorts, distances, count * sizeof(int16_t));
  const Ints distance = __builtin_convertvector(shorts, Ints);
  const Bits for_tie = (bits_of(mean_square) >> Bits(31)) & Bits(2 * kTie);
  return from_bits(bits_of(weight) + Bits::loadu(&distance) + for_tie);
}

// Returns the mean square with its sign.
SAMESTEP_INLINE Vec split(Vec master, int16_t* distances, Vec mean_square, int64_t count) {
  const Bits distance = bits_of(master) - bits_of(round_to_bf16(master));
  Ints ints;
  distance.store(&ints);
  const Shorts shorts = __builtin_convertvector(ints, Shorts);
  std::memcpy(distances, &shorts, count * sizeof(int16_t));
  return from_bits(bits_of(mean_square) | ((distance == Bits(kTie)) << Bits(31)));
}

void adamw(const AdamWStep& step, const AdamWArrays& arrays) {
  const auto count = static_cast<double>(step.count);
  const Vec scale = splat(step.gradient_scale);
  const Vec decay = splat(1 - step.learning_rate * step.weight_decay);
  const Vec rate = splat(step.learning_rate / (1 - std::pow(step.beta1, count)));
  const Vec unbias = splat(1 / std::sqrt(1 - std::pow(step.beta2, count)));
  const Vec beta1 = splat(step.beta1);
  const Vec beta2 = splat(step.beta2);
  const Vec rest1 = splat(1 - step.beta1);
  const Vec rest2 = splat(1 - step.beta2);
  const Vec eps = splat(step.eps);
  for_each_vector(arrays.size, [&, own = arrays](int64_t at, int64_t n) {
    const bool is_split = own.distances != nullptr;
    Vec master = load(own.master + at, n);
    Vec v = load(own.mean_square + at, n);
    if (is_split) master = join(master, own.distances + at, v, n);
    const Vec g = load(own.gradient + at, n) * scale;
    const Vec m = fma(load(own.mean + at, n), beta1, g * rest1);
    v = fma(v.abs(), beta2, g * g * rest2);
    master = master * decay - rate * m / fma(v.sqrt(), unbias, eps);
    store(master, own.master + at, n);
    store(m, own.mean + at, n);
    store(is_split ? split(master, own.distances + at, v, n) : v, own.mean_square + at, n);
    store(Vec(0), own.gradient + at, n);
  });
}

}  // namespace

extern const OptimizerKernels kOptimizer{sum_of_squares, adamw};

}  // namespace samestep::cpu::SAMESTEP_ISA
