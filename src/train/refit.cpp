#include "train/refit.h"

namespace samestep {

void Refit::run(const Source& source, at::Device device, Model* target) const {
  const auto master_of = [&](size_t id) {
    const Precision precision = table_.parameters[id].precision_under(precision_);
    return std::pair(source(id), stored_type(format_of(precision)));
  };
  if (target != nullptr) target->begin_version();
  for (size_t bucket = 0; bucket < redistribution_.buckets(); ++bucket) {
    const ParameterValues shares = redistribution_.fetch(bucket, master_of, device);
    if (target != nullptr) target->set_shares(shares);
  }
}

}  // namespace samestep
