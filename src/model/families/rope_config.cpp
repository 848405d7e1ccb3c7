#include "model/families/rope_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "model/files/config_json.h"

namespace samestep {
namespace {

using nlohmann::json;

constexpr const char* kTheta = "rope_theta";
constexpr const char* kType = "rope_type";
constexpr const char* kOldSection = "rope_scaling";
constexpr const char* kNewSection = "rope_parameters";
constexpr const char* kLocalTheta = "rope_local_base_freq";
constexpr const char* kOfFull = "full_attention";
constexpr const char* kOfSliding = "sliding_attention";
constexpr const char* kContext = "original_max_position_embeddings";
constexpr const char* kPartial = "partial_rotary_factor";
constexpr const char* kNeedsType = "has no effect without a rope_type, such as yarn";
constexpr double kUsualTheta = 10000;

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
std::optional<double> read_theta(const JsonFields& config) {
  if (const auto theta = theta_in(config, section_name(config))) return theta;
  if (config.has(kTheta)) return positive(config, kTheta);
  if (theta_in(config, kNewSection).value_or(kUsualTheta) != kUsualTheta) {
    config.refuse(
        kOldSection, "hides the rope_theta of rope_parameters, and transformers would ",
        "use its default. Give config.json a top-level rope_theta with the value that is meant");
  }
  return std::nullopt;
}

bool is_scaling_key(const std::string& key) {
  static const std::set<std::string> kKeys{
      "factor",    "low_freq_factor", "high_freq_factor", kContext,         "attention_factor",
      "beta_fast", "beta_slow",       "mscale",           "mscale_all_dim", "truncate"};
  return kKeys.contains(key);
}

RopeType read_type(const JsonFields& config, const std::string& name) {
  if (!config.has(name)) return RopeType::kDefault;
  const JsonFields rope = config.section(name);
  const std::string type = rope.has(kType) ? kType : "type";
  using enum RopeType;
  const RopeType chosen = rope.has(type)
                              ? rope.choose<RopeType>(type, {{"default", kDefault},
                                                             {"linear", kLinear},
                                                             {"llama3", kLlama3},
                                                             {"yarn", kYarn},
                                                             {"proportional", kProportional}})
                              : kDefault;
  // The last two say how images are placed. Text has the same position on all their axes.
  static const std::set<std::string> kPlain{kType,    "type",          kTheta,
                                            kPartial, "mrope_section", "mrope_interleaved"};
  for (const auto& [key, value] : config.raw(name).items()) {
    if (value.is_null() || kPlain.contains(key)) continue;
    if (!is_scaling_key(key)) rope.refuse(key, "is not supported. Check the spelling");
    if (!rope.has(type)) rope.refuse(key, kNeedsType);
  }
  return chosen;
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

// Those of a section's keys that a change of its type leaves.
json without_scaling(json rope) {
  for (auto entry = rope.begin(); entry != rope.end();) {
    const bool goes = entry.key() == kType || is_scaling_key(entry.key());
    entry = goes ? rope.erase(entry) : std::next(entry);
  }
  return rope;
}

}  // namespace

RopeSettings::RopeSettings(const JsonFields& config)
    : config_(config),
      section_(config.has(section_name(config)) ? config.section(section_name(config)) : config),
      type_(read_type(config, section_name(config))) {}

double RopeSettings::positive(const std::string& key) const {
  return samestep::positive(section_, key);
}

std::optional<double> RopeSettings::theta() const { return read_theta(config_); }

std::optional<double> RopeSettings::local_theta() const {
  return config_.has(kLocalTheta) ? std::optional(samestep::positive(config_, kLocalTheta))
                                  : std::nullopt;
}

// Here the top level outranks the section.
double RopeSettings::original_context() const {
  if (config_.has(kContext)) return samestep::positive(config_, kContext);
  return section_.has(kContext) ? positive(kContext)
                                : samestep::positive(config_, "max_position_embeddings");
}

int64_t RopeSettings::rotated_values(int64_t head_dim, std::optional<double> usual_share) const {
  if (type_ == RopeType::kProportional) usual_share = 1;
  for (const JsonFields* fields : {&config_, &section_}) {
    if (!usual_share && fields->get_or(kPartial, 1.0) != 1)
      fields->refuse(kPartial, "other than 1 is not supported for this model_type");
  }
  const JsonFields& fields = section_.has(kPartial) ? section_ : config_;
  const double share = fields.get_or(kPartial, usual_share.value_or(1));
  const auto values =
      static_cast<int64_t>(static_cast<double>(head_dim) * std::clamp(share, 0.0, 1.0));
  if (share > 1 || values == 0 || values % 2 != 0)
    fields.refuse(kPartial, "must leave an even number of a head's ", head_dim, " values");
  return values;
}

bool has_local_rope(const std::string& settings) {
  return settings.find(kLocalTheta) != std::string::npos;
}

void flatten_rope(json& config, const std::string& source) {
  const JsonFields fields(config, source);
  if (!fields.has(kNewSection)) return;
  const JsonFields by_type = fields.section(kNewSection);
  if (!by_type.has(kOfFull) && !by_type.has(kOfSliding)) return;
  for (const auto& [key, value] : fields.raw(kNewSection).items()) {
    if (key != kOfFull && key != kOfSliding) by_type.refuse(key, "is not a type of layer");
  }
  if (read_type(by_type, kOfSliding) != RopeType::kDefault)
    by_type.refuse(kOfSliding, "cannot be scaled. Its rope_type must be default");
  const std::optional<double> local_theta = theta_in(by_type, kOfSliding);
  json rope = section_of(by_type, kOfFull);
  rope.update(section_of(fields, kOldSection));
  config.erase(kOldSection);
  config[kNewSection] = rope;
  if (local_theta) config[kLocalTheta] = *local_theta;
}

void override_rope(json& config, const std::string& source, json& overrides) {
  const auto is_given = [&](const char* key) { return overrides.contains(key); };
  if (std::ranges::none_of(std::array{kTheta, kOldSection, kNewSection}, is_given)) return;
  const JsonFields own(config, source);
  const JsonFields given(overrides, kOverridesKey);
  const std::optional<double> new_theta = overriding_theta(given);
  const std::optional<double> theta = new_theta ? new_theta : read_theta(own);
  std::string name = section_name(own);
  json rope = section_of(own, name);
  const auto drop_scaling = [&] { rope = without_scaling(rope); };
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
      given.section(key).refuse("factor", kNeedsType);
    name = key;
  }
  for (const char* key : {kTheta, kOldSection, kNewSection}) {
    config.erase(key);
    overrides.erase(key);
  }
  if (theta) rope[kTheta] = *theta;
  config[name] = rope;
}

void spell_rope_both_ways(json& config, double theta, std::optional<double> local_theta) {
  flatten_rope(config, "config.json");
  const JsonFields fields(config, "config.json");
  const RopeSettings settings(fields);
  const RopeType type = settings.type();
  json rope = section_of(fields, section_name(fields));
  if (type == RopeType::kDefault) (rope = without_scaling(rope))[kType] = "default";
  if (type == RopeType::kLlama3 || type == RopeType::kYarn)
    rope[kContext] = std::llround(settings.original_context());
  for (const auto& [key, value] : rope.items()) {
    if (value.is_number() && key != kContext) value = value.get<double>();
  }
  rope.erase(kTheta);
  config.erase(kOldSection);
  if (type != RopeType::kDefault) config[kOldSection] = rope;
  config[kTheta] = rope[kTheta] = theta;
  config[kNewSection] = rope;
  if (!local_theta) return;
  config[kLocalTheta] = *local_theta;
  config[kNewSection] = {{kOfFull, rope},
                         {kOfSliding, {{kType, "default"}, {kTheta, *local_theta}}}};
}

void erase_old_rope_keys(json& config) {
  for (const char* key : {kTheta, kOldSection, kLocalTheta}) config.erase(key);
}

}  // namespace samestep
