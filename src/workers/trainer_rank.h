#pragma once

#include <filesystem>
#include <optional>

#include "config/run_config.h"
#include "model/files/model_folder.h"
#include "train/optimizer.h"
#include "train/trainer.h"

namespace samestep {

// Only a replica's first rank is sent a command, and this gives it to the others.
void share_command(const Mesh& mesh, PassCommand& command);

// The models, optimizer and objective of a rank that trains.
struct TrainerRank {
  // The model has no weights yet.
  TrainerRank(Model model, const ModelFolder& folder, const RunConfig& config);

  // From a checkpoint's folder, or if that is empty the pretrained model.
  void load(const std::filesystem::path& checkpoint, int64_t updates);
  // Fills a checkpoint's state/ and, without LoRA, its model/. At 0 updates there are no moments.
  void save(const std::filesystem::path& checkpoint, int64_t updates) const;
  // Under LoRA, writes the adapter into model/, once every rank has saved.
  void export_adapters(const std::filesystem::path& checkpoint) const;

  const ModelFolder& folder;
  const std::optional<LoraConfig>& lora;
  Model policy;
  // Under LoRA it is the policy itself, with the adapters that it began with, if any.
  std::optional<Model> reference;
  Optimizer optimizer;
  std::unique_ptr<const Objective> objective;
  Trainer trainer;
  // The files that exports copy passenger tensors from. Kept open, in case the folder is moved.
  std::optional<TensorFiles> passengers;
};

}  // namespace samestep
