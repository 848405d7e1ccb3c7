#pragma once

#include <functional>
#include <string>

#include "model/architecture.h"

namespace samestep {

class JsonFields;

// Tells a family which of its tensor layouts a checkpoint has. The export keeps that layout.
using HasTensor = std::function<bool(const std::string& name)>;

struct Family {
  // Reads config.json, and refuses by name any option that it would compute wrongly.
  Architecture (*build)(const JsonFields& config, const HasTensor& has_tensor);
  // The keys that it reads, and so that a recipe may override, between spaces. `|` joins the
  // spellings of one setting.
  std::string settings;
  // A JSON object of what transformers' config class supplies for the keys that a config lacks.
  std::string defaults = "{}";
};

// By the config's model_type. Throws an InputError that lists the supported ones.
Family family_of(const JsonFields& config);

// Refuses settings that change another family's function, unless they are among this family's
// `settings` or have a neutral value. Many different models are published as a "llama".
void refuse_foreign_settings(const JsonFields& config, const std::string& settings,
                             int64_t max_positions);

}  // namespace samestep
