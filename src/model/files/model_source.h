#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

namespace samestep {

class JsonFields;

// What a PEFT folder or a checkpoint adds to a plain Hugging Face folder. The edge finds these.
struct ModelAdditions {
  std::optional<std::filesystem::path> adapter;  // A PEFT folder.
  // A full run's state/, whose weights are unrounded.
  std::optional<std::filesystem::path> masters;
  // The config.json that the adapter was trained under, and the stop ids of its run.
  std::optional<std::filesystem::path> config;
  std::optional<std::filesystem::path> generation_config;
  // What a new adapter calls the plain folder: a hub name or an absolute path.
  std::optional<std::string> base_name;
  std::optional<std::string> base_revision;
};

ModelAdditions read_model_additions(const JsonFields& fields);

// All the files of a model, as a user names it.
struct ModelSource {
  // NOLINTNEXTLINE(google-explicit-constructor): a plain folder is a whole model.
  ModelSource(std::filesystem::path folder, ModelAdditions additions = {})
      : folder(std::move(folder)), additions(std::move(additions)) {}

  std::filesystem::path folder;
  ModelAdditions additions;
};

}  // namespace samestep
