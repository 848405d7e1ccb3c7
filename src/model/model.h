#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "model/architecture.h"
#include "model/batch.h"
#include "moe/router.h"
#include "ops/backend.h"
#include "ops/tuning/tile_table.h"

namespace samestep {

// What the sampler keeps of its sequences' contexts.
struct Cache {
  std::vector<Tensor> kv;      // A store for each attention layer.
  std::vector<Tensor> states;  // A store for each Mamba layer.
};

// What becomes of a checkpoint's 8-bit tensors.
enum class EightBit : uint8_t { kWiden, kKeep };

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
  void load(const std::filesystem::path& folder, EightBit eight_bit);
  void refit(const std::function<Tensor(ParameterId)>& master_of);

  // Looks up the tuned config of the experts' weights. Until then they run on default tiles.
  void find_tuned_tiles(const Notify& notify);
  ExpertTiles tiles(WeightFormat format, int64_t tokens) const;

  // Memory is committed as it is first written.
  Cache new_cache(int64_t kv_tiles, int64_t state_slots) const;
  // Writes the batch's keys, values and states into the cache, and draws from its head rows.
  std::vector<DrawnToken> sample(const Batch& batch, const Cache& cache,
                                 std::span<const Draw> draws, RoutingTrace* trace = nullptr) const;
  // As Backend::logprobs. With gradients on, the batch must outlive the backward pass.
  Tensor logprobs(const ScoringBatch& scored, const ScoringOptions& options,
                  RoutingTrace* trace = nullptr) const;
  // Runs the blocks only to fill a trace.
  void trace_routing(const Batch& batch, RoutingTrace& trace) const;

 private:
  void set(ParameterId id, const Tensor& master);

  std::shared_ptr<const Architecture> architecture_;
  std::shared_ptr<const Backend> backend_;
  std::vector<Weight> weights_;
  std::map<WeightFormat, TileTable> tile_tables_;
  int64_t version_ = 0;
};

}  // namespace samestep
