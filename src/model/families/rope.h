#pragma once

#include <cstdint>
#include <optional>

#include "model/architecture.h"

namespace samestep {

class JsonFields;

// What a family's config class supplies where config.json is silent.
struct RopeDefaults {
  double theta = 10000;
  std::optional<double> rotated_share = {};  // Of a head. Unset: the family can only rotate it all.
};

// With any scaling that the config asks for.
Rope read_rope(const JsonFields& config, int64_t head_dim, const RopeDefaults& defaults = {});
// What latent attention multiplies its scores by under YaRN, besides Rope::scale.
double read_score_gain(const JsonFields& config);
// That of the layers with a sliding window, where it is their own. It is never scaled.
Rope read_local_rope(const JsonFields& config, int64_t head_dim, double usual_theta);

}  // namespace samestep
