#include "model/families/rope_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <set>

#include "core/json_fields.h"
#include "model/files/config_json.h"

namespace samestep {
namespace {

using nlohmann::json;

constexpr const char* kTheta = "rope_theta";
constexpr const char* kType = "rope_type";
constexpr const char* kOldSection = "rope_scaling";
constexpr const char* kNewSection = "rope_parameters";
constexpr const char* kContext = "original_max_position_embeddings";
constexpr const char* kPartial = "partial_rotary_factor";
constexpr double kDefaultTheta = 10000;

double positive(const JsonFields& fields, const std::string& key) {
  const auto value = fields.get<double>(key);
  if (!(value > 0)) fields.refuse(key, "must be positive");
  return value;
}

// As in transformers, the old section outranks the new.
std::string section_name(const JsonFields& config) {
  return config.has(kOldSection) && !config.raw(kOldSection).empty() ? kOldSection : kNewSection;
}

// A copy, which may be empty, with its type under the present name.
json section_of(const JsonFields& config, const std::string& name) {
  if (!config.has(name)) return json::object();
  const JsonFields fields = config.section(name);
  json section = config.raw(name);
  if (!fields.has(kType) && fields.has("type")) section[kType] = fields.raw("type");
  section.erase("type");
  return section;
}

std::optional<double> theta_in(const JsonFields& config, const std::string& section) {
  if (!config.has(section) || !config.section(section).has(kTheta)) return std::nullopt;
  return positive(config.section(section), kTheta);
}

// A section outranks the top level.
double read_theta(const JsonFields& config) {
  if (const auto theta = theta_in(config, section_name(config))) return *theta;
  if (config.has(kTheta)) return positive(config, kTheta);
  if (theta_in(config, kNewSection).value_or(kDefaultTheta) != kDefaultTheta) {
    config.refuse(
        kOldSection, "hides the rope_theta of rope_parameters, and transformers would ",
        "use 10000. Give config.json a top-level rope_theta with the value that is meant");
  }
  return kDefaultTheta;
}

// Here the top level outranks the section.
double read_context(const JsonFields& config, const JsonFields& rope) {
  if (config.has(kContext)) return positive(config, kContext);
  return rope.has(kContext) ? positive(rope, kContext)
                            : positive(config, "max_position_embeddings");
}

// Whether the section asks for Llama 3's scaling. It may ask for no other.
bool is_scaled(const JsonFields& config, const std::string& name) {
  if (!config.has(name)) return false;
  const JsonFields rope = config.section(name);
  const std::string type = rope.has(kType) ? kType : "type";
  const bool scaled =
      rope.has(type) && rope.choose<bool>(type, {{"default", false}, {"llama3", true}});
  static const std::set<std::string> kPlain{kType, "type", kTheta, kPartial};
  static const std::set<std::string> kScaling{"factor", "low_freq_factor", "high_freq_factor",
                                              kContext};
  for (const auto& [key, value] : config.raw(name).items()) {
    if (value.is_null() || kPlain.contains(key)) continue;
    if (!kScaling.contains(key)) rope.refuse(key, "is not supported. Check the spelling");
    if (!rope.has(type)) rope.refuse(key, "has no effect without rope_type: llama3");
  }
  return scaled;
}

// The one theta that the overrides give, in any of its three places.
std::optional<double> overriding_theta(const JsonFields& overrides) {
  std::optional<double> theta;
  if (overrides.has(kTheta)) theta = positive(overrides, kTheta);
  for (const char* name : {kNewSection, kOldSection}) {
    const std::optional<double> own = theta_in(overrides, name);
    if (theta && own && theta != own)
      overrides.refuse(name, "has a second rope_theta. Give only one");
    if (own) theta = own;
  }
  return theta;
}

// Llama 3 slows the waves that are long beside the original context, leaves the short ones, and
// blends those between.
void stretch_long_waves(const JsonFields& config, const JsonFields& rope,
                        std::vector<float>& frequencies) {
  const double factor = positive(rope, "factor");
  const double low = positive(rope, "low_freq_factor");
  const double high = positive(rope, "high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "must be above low_freq_factor");
  const double context = read_context(config, rope);
  for (float& frequency : frequencies) {
    const double waves = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((waves - low) / (high - low), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

}  // namespace

std::vector<float> read_rope_frequencies(const JsonFields& config, int64_t head_dim) {
  const std::string section = section_name(config);
  const JsonFields rope = config.has(section) ? config.section(section) : config;
  for (const JsonFields* fields : {&config, &rope}) {
    if (fields->get_or(kPartial, 1.0) != 1) {
      fields->refuse(kPartial, "other than 1 is not supported");
    }
  }
  const double theta = read_theta(config);

  std::vector<float> frequencies(head_dim / 2);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    // Rounded where transformers rounds, since a late position magnifies the last bit.
    const float exponent = static_cast<float>(2 * i) / static_cast<float>(head_dim);
    frequencies[i] = 1 / static_cast<float>(std::pow(theta, static_cast<double>(exponent)));
  }
  if (is_scaled(config, section)) stretch_long_waves(config, rope, frequencies);
  return frequencies;
}

void override_rope(json& config, const std::string& source, json& overrides) {
  const auto is_given = [&](const char* key) { return overrides.contains(key); };
  if (std::ranges::none_of(std::array{kTheta, kOldSection, kNewSection}, is_given)) return;
  const JsonFields own(config, source);
  const JsonFields given(overrides, kOverridesKey);
  const std::optional<double> new_theta = overriding_theta(given);
  const double theta = new_theta ? *new_theta : read_theta(own);
  std::string name = section_name(own);
  json rope = section_of(own, name);
  const auto drop_scaling = [&] { rope = {{kPartial, rope.value(kPartial, json())}}; };
  for (const char* key : {kNewSection, kOldSection}) {
    if (is_given(key) && !given.has(key)) drop_scaling();
  }
  for (const char* key : {kNewSection, kOldSection}) {
    if (!given.has(key)) continue;
    const json section = section_of(given, key);
    if (section.contains(kType) && section[kType] != rope.value(kType, json())) drop_scaling();
    if (section.contains(kContext)) config.erase(kContext);
    rope.update(section);
    if (rope.value(kType, json()) == "default" && section.contains("factor") &&
        !section.contains(kType))
      given.section(key).refuse("factor", "has no effect without rope_type: llama3");
    name = key;
  }
  for (const char* key : {kTheta, kOldSection, kNewSection}) {
    config.erase(key);
    overrides.erase(key);
  }
  if (rope.value(kPartial, json()).is_null()) rope.erase(kPartial);
  rope[kTheta] = theta;
  config[name] = rope;
}

void spell_rope_both_ways(json& config) {
  const JsonFields fields(config, "config.json");
  const std::string name = section_name(fields);
  const double theta = read_theta(fields);
  json scaling;
  if (is_scaled(fields, name)) {
    const JsonFields rope = fields.section(name);
    scaling = {{kType, "llama3"}, {kContext, std::llround(read_context(fields, rope))}};
    for (const char* key : {"factor", "low_freq_factor", "high_freq_factor"})
      scaling[key] = rope.get<double>(key);
  }
  config[kTheta] = theta;
  config[kNewSection] = scaling.is_null() ? json{{kType, "default"}} : scaling;
  config[kNewSection][kTheta] = theta;
  config.erase(kOldSection);
  if (!scaling.is_null()) config[kOldSection] = scaling;
}

}  // namespace samestep
