#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace samestep {

class JsonFields;

// Radians per position for each pair of a head, from a transformers 4 or 5 config.
std::vector<float> read_rope_frequencies(const JsonFields& config, int64_t head_dim);

// Moves RoPE's keys from `overrides` into `config`, whichever of the spellings each of them uses.
// What the overrides leave out, such as theta, stays. `source` names the config.
void override_rope(nlohmann::json& config, const std::string& source, nlohmann::json& overrides);

// transformers 5 reads rope_parameters, and 4 only rope_theta and rope_scaling.
void spell_rope_both_ways(nlohmann::json& config);

}  // namespace samestep
