#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/json_fields.h"

// Where RoPE's settings stand in the configs of transformers 4 and 5.
namespace samestep {

enum class RopeType : uint8_t { kDefault, kLinear, kLlama3, kYarn, kProportional };

class RopeSettings {
 public:
  // Refuses a type or a key that is not implemented.
  explicit RopeSettings(const JsonFields& config);

  RopeType type() const { return type_; }
  // The type's own keys are here.
  const JsonFields& section() const { return section_; }
  double positive(const std::string& key) const;

  std::optional<double> theta() const;
  std::optional<double> local_theta() const;  // Of the layers with a sliding window.
  double original_context() const;
  // How many of a head's values turn. Without a usual share, all must.
  int64_t rotated_values(int64_t head_dim, std::optional<double> usual_share) const;

 private:
  const JsonFields& config_;
  JsonFields section_;
  RopeType type_;
};

// Whether a family with these settings has a second RoPE, for its layers with a window.
bool has_local_rope(const std::string& settings);
// For those, transformers 5 may give rope_parameters a section for each type of layer. This puts
// them as 4 does, which is how the rest of this file reads them.
void flatten_rope(nlohmann::json& config, const std::string& source);

// Moves RoPE's keys from `overrides` into `config`, whichever of the spellings each of them uses.
// What the overrides leave out, such as theta, stays. `source` names the config.
void override_rope(nlohmann::json& config, const std::string& source, nlohmann::json& overrides);

// transformers 5 reads rope_parameters, and 4 only rope_theta and rope_scaling.
void spell_rope_both_ways(nlohmann::json& config, double theta, std::optional<double> local_theta);
void erase_old_rope_keys(nlohmann::json& config);

}  // namespace samestep
