#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

namespace samestep {

constexpr const char* kOverridesKey = "policy.hf_config_overrides";

// Merges a recipe's overrides into a config, so that no other spelling of a setting outranks them.
// One that would have no effect is refused. `settings` are the family's, as in Family.
void apply_overrides(nlohmann::json& config, const std::string& source, nlohmann::json overrides,
                     const std::string& settings);

// Refuses to pass one family off as another, unless the two are known to compute the same.
void check_forced_model_type(const nlohmann::json& config, const nlohmann::json& overrides);

}  // namespace samestep
