#include "model/families/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/json_fields.h"
#include "model/families/rope_config.h"

namespace samestep {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

Rope unscaled(int64_t size, double theta) {
  Rope rope{std::vector<float>(size / 2), 1, theta};
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    // Rounded where transformers rounds, since a late position magnifies the last bit.
    const float exponent = static_cast<float>(2 * i) / static_cast<float>(size);
    rope.frequencies[i] =
        1 / static_cast<float>(std::pow(rope.theta, static_cast<double>(exponent)));
  }
  return rope;
}

// Llama 3 slows the waves that are long beside the original context, leaves the short ones, and
// blends those between.
void stretch_long_waves(const RopeSettings& settings, Rope& rope) {
  const double factor = settings.positive("factor");
  const double low = settings.positive("low_freq_factor");
  const double high = settings.positive("high_freq_factor");
  if (high <= low) settings.section().refuse("high_freq_factor", "must be above low_freq_factor");
  const double context = settings.original_context();
  for (float& frequency : rope.frequencies) {
    const double kept = std::clamp((context * frequency / kTurn - low) / (high - low), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

double yarn_gain(double factor, double slope) {
  return factor > 1 ? 0.1 * slope * std::log(factor) + 1 : 1;
}

double yarn_scale(const RopeSettings& settings, double factor) {
  const JsonFields& section = settings.section();
  if (section.has("attention_factor")) return settings.positive("attention_factor");
  const double own = section.get_or("mscale", 0.0);
  const double of_all = section.get_or("mscale_all_dim", 0.0);
  return own != 0 && of_all != 0 ? yarn_gain(factor, own) / yarn_gain(factor, of_all)
                                 : yarn_gain(factor, 1);
}

// YaRN does the same with a blend that is linear in the pair's index, and sharpens the scores.
void apply_yarn(const RopeSettings& settings, Rope& rope) {
  const double factor = settings.positive("factor");
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](const char* key, double usual) {
    const double turns = settings.section().has(key) ? settings.positive(key) : usual;
    return pairs * std::log(settings.original_context() / (turns * kTurn)) / std::log(rope.theta);
  };
  double first = pair_that_turns("beta_fast", 32);
  double last = pair_that_turns("beta_slow", 1);
  if (settings.section().get_or("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  for (double pair = 0; float& frequency : rope.frequencies) {
    const double slowed =
        std::clamp((pair++ - first) / (last == first ? 1e-3 : last - first), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (1 - slowed + slowed / factor));
  }
  rope.scale = static_cast<float>(yarn_scale(settings, factor));
}

// The whole head's frequencies, of which all but the first are 0.
Rope proportional(const RopeSettings& settings, int64_t head_dim, int64_t rotated, double theta) {
  const double factor = settings.section().has("factor") ? settings.positive("factor") : 1;
  Rope rope = unscaled(head_dim, theta);
  for (int64_t pair = 0; float& frequency : rope.frequencies)
    frequency = 2 * pair++ < rotated ? frequency / static_cast<float>(factor) : 0;
  return rope;
}

}  // namespace

Rope read_rope(const JsonFields& config, int64_t head_dim, const RopeDefaults& defaults) {
  const RopeSettings settings(config);
  const int64_t size = settings.rotated_values(head_dim, defaults.rotated_share);
  Rope rope = unscaled(size, settings.theta().value_or(defaults.theta));
  switch (settings.type()) {
    case RopeType::kDefault:
      break;
    case RopeType::kLinear:
      for (float& frequency : rope.frequencies)
        frequency /= static_cast<float>(settings.positive("factor"));
      break;
    case RopeType::kLlama3:
      stretch_long_waves(settings, rope);
      break;
    case RopeType::kYarn:
      apply_yarn(settings, rope);
      break;
    case RopeType::kProportional:
      return proportional(settings, head_dim, size, rope.theta);
  }
  return rope;
}

double read_score_gain(const JsonFields& config) {
  const RopeSettings settings(config);
  const double slope = settings.section().get_or("mscale_all_dim", 0.0);
  if (settings.type() == RopeType::kDefault || slope == 0) return 1;
  return std::pow(yarn_gain(settings.positive("factor"), slope), 2);
}

Rope read_local_rope(const JsonFields& config, int64_t head_dim, double usual_theta) {
  return unscaled(head_dim, RopeSettings(config).local_theta().value_or(usual_theta));
}

}  // namespace samestep
