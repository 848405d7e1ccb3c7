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

void adamw(const AdamWStep& step, int64_t size, float* master, float* gradient, float* mean,
           float* mean_square) {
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
  for_each_row(ceil_div(size, kBlock), kBlock, [&](int64_t block) {
    for_each_vector(std::min(kBlock, size - block * kBlock), [&](int64_t offset, int64_t n) {
      const int64_t at = block * kBlock + offset;
      const Vec g = load(gradient + at, n) * scale;
      const Vec m = fma(load(mean + at, n), beta1, g * rest1);
      const Vec v = fma(load(mean_square + at, n), beta2, g * g * rest2);
      store(load(master + at, n) * decay - rate * m / fma(v.sqrt(), unbias, eps), master + at, n);
      store(m, mean + at, n);
      store(v, mean_square + at, n);
      store(Vec(0), gradient + at, n);
    });
  });
}

}  // namespace

extern const OptimizerKernels kOptimizer{sum_of_squares, adamw};

}  // namespace samestep::cpu::SAMESTEP_ISA
