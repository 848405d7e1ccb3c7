#pragma once

#include "config/run_config.h"
#include "model/files/model_folder.h"
#include "train/trainer.h"

namespace samestep {

// One rank's shard of the teacher, which only ever runs forward.
struct TeacherRank {
  // It reads no weights.
  TeacherRank(const RunConfig& config, const Mesh& mesh,
              const std::shared_ptr<const Backend>& backend);

  void load() { model.load(folder.source(), EightBit::kWiden); }

  ModelFolder folder;
  Model model;
  Trainer trainer;
};

}  // namespace samestep
