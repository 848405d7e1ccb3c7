#include "workers/teacher_rank.h"

#include "config/model_rules.h"
#include "moe/dispatcher.h"

namespace samestep {

TeacherRank::TeacherRank(const RunConfig& config, const Mesh& mesh,
                         const std::shared_ptr<const Backend>& backend)
    : folder(open_teacher(*config.teacher)),
      model(folder.architecture(), backend, mesh,
            make_dispatcher({}, mesh, backend, folder.architecture()->experts)),
      trainer(model, config.learner.trainer) {
  model.quantise(config.teacher->quantisation);
}

}  // namespace samestep
