#include "workers/trainer_rank.h"

#include "core/wire.h"
#include "model/files/peft_adapter.h"

namespace samestep {
namespace {

void share_from_first(const RankGroup& group, PassCommand& command) {
  if (group.size() == 1) return;
  const std::vector<std::string> arrived =
      group.exchange(std::vector(group.size(), group.rank() == 0 ? to_wire(command) : ""));
  std::string_view bytes = arrived[0];
  read_value(bytes, command);
}

}  // namespace

TrainerRank::TrainerRank(Model model, const ModelFolder& folder, const RunConfig& config)
    : folder(folder),
      lora(config.lora),
      policy(std::move(model)),
      reference(config.has_reference_model() ? std::optional(policy.without_weights())
                                             : std::nullopt),
      optimizer(policy, config.learner.optimizer),
      objective(config.objective()),
      trainer(policy, config.learner.trainer, objective.get(), &optimizer,
              lora ? &policy : (reference ? &*reference : nullptr)) {}

void TrainerRank::load(const std::filesystem::path& checkpoint, int64_t updates) {
  const ModelSource& source = folder.source();
  if (!lora && !folder.architecture()->table.passenger_prefixes.empty())
    passengers.emplace(folder.path(), kModelStem);
  if (lora) policy.load(source, EightBit::kWiden);
  if (reference) reference->load(source, EightBit::kWiden);
  if (!checkpoint.empty()) {
    optimizer.load_state(checkpoint / "state", updates);
  } else if (lora && !source.additions.adapter) {
    optimizer.start_adapters(*lora);
  } else {
    optimizer.load_pretrained(source);
  }
}

void share_command(const Mesh& mesh, PassCommand& command) {
  if (mesh.place.tensor_rank() == 0) {
    if (mesh.place.context_rank() == 0) share_from_first(mesh.pipeline, command);
    share_from_first(mesh.context, command);
  }
  share_from_first(mesh.tensor, command);
}

void TrainerRank::save(const std::filesystem::path& checkpoint, int64_t updates) const {
  const auto export_weights = [&] {
    if (!lora) optimizer.export_weights(checkpoint / "model", passengers ? &*passengers : nullptr);
  };
  then_in_any_case([&] { optimizer.save_state(checkpoint / "state", updates); }, export_weights);
}

void TrainerRank::export_adapters(const std::filesystem::path& checkpoint) const {
  if (policy.mesh().place.rank != 0) return;
  export_peft_adapter(optimizer.saved_masters(checkpoint / "state"), folder.source(),
                      checkpoint / "model");
}

}  // namespace samestep
