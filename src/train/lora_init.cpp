#include "train/lora_init.h"

#include <ATen/ops/empty.h>

#include <cmath>
#include <numbers>

#include "core/random.h"

namespace samestep {
namespace {

// Rollouts take the seed's streams from 0 up.
constexpr int64_t kAdapterStream = -1;

double standard_normal(const RandomKey& key) {
  return std::sqrt(-2 * std::log1p(-key.child(0).uniform())) *
         std::cos(2 * std::numbers::pi * key.child(1).uniform());
}

double draw(const LoraConfig& config, int64_t inputs, const RandomKey& key) {
  if (config.init == LoraInit::kKaiming) return (2 * key.uniform() - 1) / std::sqrt(inputs);
  const double xavier = std::sqrt(2 / static_cast<double>(inputs + config.dim));
  return standard_normal(key) * (config.init == LoraInit::kXavier ? xavier : 0.2);
}

}  // namespace

Tensor first_values(const LoraConfig& config, const ParameterTable& table, const Adapter& adapter,
                    const Boxes& boxes) {
  const int64_t inputs = table.parameters[adapter.a].columns;
  const RandomKey key =
      RandomKey(config.seed).child(kAdapterStream).child(static_cast<int64_t>(adapter.a));
  Tensor values = at::empty({values_in(boxes)}, at::kFloat);
  float* next = values.data_ptr<float>();
  for (const auto& [rows, columns] : boxes) {
    for (int64_t row = rows.begin; row < rows.end(); ++row) {
      for (int64_t column = columns.begin; column < columns.end(); ++column) {
        *next++ = static_cast<float>(draw(config, inputs, key.child(row * inputs + column)));
      }
    }
  }
  return values;
}

}  // namespace samestep
