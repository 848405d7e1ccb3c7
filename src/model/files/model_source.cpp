#include "model/files/model_source.h"

#include "core/json_fields.h"

namespace samestep {

ModelAdditions read_model_additions(const JsonFields& fields) {
  const auto path = [&](const std::string& key) -> std::optional<std::filesystem::path> {
    if (!fields.has(key)) return std::nullopt;
    return fields.get<std::string>(key);
  };
  ModelAdditions additions{
      path("adapter"), path("masters"), path("config"), path("generation_config"), {}, {}};
  fields.read("base_name", additions.base_name);
  fields.read("base_revision", additions.base_revision);
  return additions;
}

}  // namespace samestep
