#include "train/refit.h"

namespace samestep {

void Refit::run(std::span<const AdamWState> states, Model* target) const {
  const auto master_of = [&](size_t id) {
    const Precision precision = table_.parameters[id].precision_under(precision_);
    return std::pair(states.empty() ? Tensor() : states[id].master,
                     stored_type(format_of(precision)));
  };
  if (target != nullptr) target->begin_version();
  const at::Device device =
      target != nullptr ? target->backend().device() : states[0].master.device();
  for (size_t bucket = 0; bucket < redistribution_.buckets(); ++bucket) {
    for (const auto& [id, values] : redistribution_.fetch(bucket, master_of, device))
      target->set(id, values);
  }
}

}  // namespace samestep
