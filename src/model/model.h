#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "model/architecture.h"
#include "model/batch.h"
#include "ops/backend.h"

namespace samestep {

// One store for each attention layer.
using KvCache = std::vector<Tensor>;

// An architecture with weights. Sampling and training both run its one forward pass.
class Model {
 public:
  // It has no weights until load or refit.
  Model(std::shared_ptr<const Architecture> architecture, std::shared_ptr<const Backend> backend);

  const Architecture& architecture() const { return *architecture_; }
  const Backend& backend() const { return *backend_; }
  Weight& weight(ParameterId id) { return weights_[id]; }
  const Weight& weight(ParameterId id) const { return weights_[id]; }

  // Rises whenever the weights change. Whatever was cached under another version is stale.
  int64_t version() const { return version_; }
  void load(const std::filesystem::path& folder);
  void refit(const std::function<Tensor(ParameterId)>& master_of);

  KvCache new_cache(int64_t tiles) const;
  // Writes the batch's keys and values into the cache, and draws from its head rows.
  std::vector<DrawnToken> sample(const Batch& batch, const KvCache& cache,
                                 std::span<const Draw> draws) const;
  // As Backend::logprobs. With gradients on, the batch must outlive the backward pass.
  Tensor logprobs(const ScoringBatch& scored, const ScoringOptions& options) const;

 private:
  Tensor forward(const Batch& batch, const KvCache* cache, bool checkpointing) const;

  std::shared_ptr<const Architecture> architecture_;
  std::shared_ptr<const Backend> backend_;
  std::vector<Weight> weights_;
  int64_t version_ = 0;
};

}  // namespace samestep
