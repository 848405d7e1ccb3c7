#include "run/trainer_rank.h"

#include "core/wire.h"
#include "model/lora_export.h"

namespace samestep {
namespace {

void share_from_first(const RankGroup& group, PassOrder& order) {
  if (group.size() == 1) return;
  const std::vector<std::string> arrived =
      group.exchange(std::vector(group.size(), group.rank() == 0 ? to_wire(order) : ""));
  std::string_view bytes = arrived[0];
  read_value(bytes, order);
}

}  // namespace

TrainerRank::TrainerRank(Model model, const ModelFolder& folder, const RunConfig& config)
    : folder(folder),
      lora(config.lora),
      policy(std::move(model)),
      reference(config.learner.trainer.loss.needs_reference() && !lora
                    ? std::optional(policy.without_weights())
                    : std::nullopt),
      optimizer(policy, config.learner.optimizer),
      trainer(policy, lora ? &policy : (reference ? &*reference : nullptr), &optimizer,
              config.learner.trainer) {}

void TrainerRank::load(const std::filesystem::path& checkpoint, int64_t updates) {
  const ParameterTable& table = folder.architecture()->table;
  if (lora || table.passenger_prefix)
    pretrained.emplace(table.pretrained(), folder.path(), kModelStem);
  if (lora) policy.load(folder.path(), EightBit::kWiden);
  if (reference) reference->load(folder.path(), EightBit::kWiden);
  if (!checkpoint.empty()) {
    optimizer.load_state(checkpoint / "state", updates);
  } else if (lora) {
    optimizer.start_adapters(*lora);
  } else {
    optimizer.load_pretrained(folder.path());
  }
}

PassReport TrainerRank::run_pass(PassOrder order) const {
  const Mesh& mesh = policy.mesh();
  if (mesh.place.tensor_rank() == 0) share_from_first(mesh.pipeline, order);
  share_from_first(mesh.tensor, order);
  return trainer.run(std::move(order));
}

void TrainerRank::save(const std::filesystem::path& checkpoint, int64_t updates) const {
  const auto export_weights = [&] {
    if (!lora)
      optimizer.export_weights(checkpoint / "model", pretrained ? &pretrained->files() : nullptr);
  };
  then_in_any_case([&] { optimizer.save_state(checkpoint / "state", updates); }, export_weights);
}

void TrainerRank::export_adapters(const std::filesystem::path& checkpoint) const {
  const ParameterReader masters = optimizer.saved_masters(checkpoint / "state");
  const Precision precision = policy.backend().precision();
  const Place& place = policy.mesh().place;
  if (place.rank == 0) export_peft_adapter(masters, *lora, precision, checkpoint / "adapter");
  export_merged(*pretrained, masters, precision, place.ranks, place.rank, checkpoint / "model");
}

}  // namespace samestep
