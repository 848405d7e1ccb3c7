#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/json_fields.h"

namespace samestep {
namespace {

double positive(const JsonFields& fields, const std::string& key) {
  const auto value = fields.get<double>(key);
  if (!(value > 0)) fields.refuse(key, "must be positive");
  return value;
}

// Llama 3 slows the waves that are long beside the original context, leaves the short ones, and
// blends those between.
void stretch_long_waves(const JsonFields& config, const JsonFields& rope,
                        std::vector<float>& frequencies) {
  const double factor = positive(rope, "factor");
  const double low = positive(rope, "low_freq_factor");
  const double high = positive(rope, "high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "must be above low_freq_factor");
  const double context = rope.has("original_max_position_embeddings")
                             ? positive(rope, "original_max_position_embeddings")
                             : positive(config, "max_position_embeddings");
  for (float& frequency : frequencies) {
    const double waves = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((waves - low) / (high - low), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

}  // namespace

std::vector<float> read_rope_frequencies(const JsonFields& config, int64_t head_dim) {
  // As in transformers, the old section outranks the new, and either outranks the top level.
  const std::string section = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const JsonFields rope = config.has(section) ? config.section(section) : config;
  for (const JsonFields* fields : {&config, &rope}) {
    if (fields->get_or("partial_rotary_factor", 1.0) != 1) {
      fields->refuse("partial_rotary_factor", "other than 1 is not supported");
    }
  }
  const JsonFields& holder = rope.has("rope_theta") ? rope : config;
  const double theta = holder.has("rope_theta") ? positive(holder, "rope_theta") : 10000;

  std::vector<float> frequencies(head_dim / 2);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    // Rounded where transformers rounds, since a late position magnifies the last bit.
    const float exponent = static_cast<float>(2 * i) / static_cast<float>(head_dim);
    frequencies[i] = 1 / static_cast<float>(std::pow(theta, static_cast<double>(exponent)));
  }
  const std::string type = rope.has("rope_type") ? "rope_type" : "type";
  if (config.has(section) && rope.has(type) &&
      rope.choose<bool>(type, {{"default", false}, {"llama3", true}})) {
    stretch_long_waves(config, rope, frequencies);
  }
  return frequencies;
}

void write_rope_turns(std::span<const float> frequencies, int64_t position, float* turns) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double angle = static_cast<float>(position) * frequencies[i];
    turns[i] = static_cast<float>(std::cos(angle));
    turns[frequencies.size() + i] = static_cast<float>(std::sin(angle));
  }
}

}  // namespace samestep
