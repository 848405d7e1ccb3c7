#include "model/sharded_weights.h"

#include "model/model.h"
#include "ops/buffers.h"

namespace samestep {

ShardedWeights::ShardedWeights(const Model& model) : shares_(model.shard().slices.size()) {
  const DomainShares& domain = model.domain_shares();
  for (ParameterId id = 0; id < shares_.size(); ++id) {
    if (!domain.is_shared(id)) continue;
    shares_[id] =
        lasting_on(model.backend().device(), {values_in(domain.share(id))}, domain.type(id));
  }
}

std::function<ParameterValues()> ShardedWeights::start_gather(const Model& model,
                                                              size_t unit) const {
  ParameterValues own;
  for (const ParameterId id : model.shard().units[unit]) {
    if (shares_[id].defined()) own.emplace_back(id, shares_[id]);
  }
  return model.domain_shares().start_gather(own);
}

void ShardedWeights::use(const Model& model, size_t unit, std::optional<size_t> next) {
  release(model);
  const ParameterValues slices =
      next_ ? std::exchange(next_, nullptr)() : start_gather(model, unit)();
  if (next) next_ = start_gather(model, *next);
  for (const auto& [id, values] : slices) {
    model.refill(id, values);
    whole_.push_back(id);
  }
}

void ShardedWeights::release(const Model& model) {
  for (const ParameterId id : std::exchange(whole_, {})) model.release(id);
}

}  // namespace samestep
