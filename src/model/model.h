#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "model/architecture.h"
#include "model/batch_layout.h"
#include "model/files/model_source.h"
#include "model/quantisation.h"
#include "model/shard.h"
#include "model/sharded_weights.h"
#include "moe/dispatcher.h"
#include "moe/router.h"
#include "ops/backend.h"
#include "ops/tuning/tile_table.h"

namespace samestep {

// What the sampler keeps of its sequences: for each block, the store of its CacheEntry, if any.
using Cache = std::vector<Tensor>;

// What becomes of a checkpoint's 8-bit tensors.
enum class EightBit : uint8_t { kWiden, kKeep };

// The memory of a rank's slice of a parameter. `format` is set if it is kept in 8 bits.
int64_t bytes_of_weight(const Parameter& parameter, const Slice& slice, Precision precision,
                        std::optional<WeightFormat> format = {});

// One rank's shard of an architecture, with weights. Sampling and training both run its one forward
// pass. The ranks of a tensor or expert group run their passes together.
class Model {
 public:
  // It has no weights until they are loaded or set. Expert parallelism needs a dispatcher.
  Model(std::shared_ptr<const Architecture> architecture, std::shared_ptr<const Backend> backend,
        Mesh mesh = {}, std::shared_ptr<Dispatcher> dispatcher = nullptr);

  // In the same layout, and sharing the dispatcher's buffers.
  Model without_weights() const { return {architecture_, backend_, mesh_, dispatcher_}; }

  const Mesh& mesh() const { return mesh_; }
  const Shard& shard() const { return shard_; }
  Dispatcher* dispatcher() const { return dispatcher_.get(); }
  const Architecture& architecture() const { return *architecture_; }
  const Backend& backend() const { return *backend_; }
  Weight& weight(ParameterId id) { return weights_[id]; }
  const Weight& weight(ParameterId id, int64_t segment = 0) const {
    return weights_[index_of(id, segment)];
  }
  // Has backward add to these flat values.
  void set_gradient(ParameterId id, const Tensor& gradient);
  const DomainShares& domain_shares() const { return *domain_shares_; }

  // Those of Architecture::ropes, on the device.
  const std::vector<Tensor>& rope_frequencies() const { return rope_frequencies_; }

  // Rises whenever the weights change. Whatever was cached under another version is stale.
  int64_t version() const { return version_; }
  // All but the adapters that are trained. Only a whole model can keep 8-bit weights.
  void load(const ModelSource& source, EightBit eight_bit);
  void begin_version() { ++version_; }
  // From the FP32 values of its slice.
  void set(ParameterId id, const Tensor& values);
  // From those of its shares. The ranks of a domain call it together. Frozen weights are skipped.
  void set_shares(const ParameterValues& shares);
  // Has `set` keep some weights in 8 bits, which cannot be trained.
  void quantise(const QuantisationConfig& config) {
    formats_ = quantised_formats(*architecture_, config);
  }
  std::span<const Weight> weights() const { return weights_; }
  // Those that hold its weights between passes.
  std::vector<Tensor> tensors() const;
  int64_t weight_bytes() const { return bytes_in(tensors()); }
  // About what the weights that it still lacks will take.
  int64_t bytes_to_load() const;

  // With sharded weights, a pass calls this before it reads one of Shard::units, and `end_pass`
  // when it is done. See ShardedWeights::use.
  void use_unit(size_t unit, std::optional<size_t> next) const;
  void end_pass() const;
  // Takes away a sharded weight's memory, and gives it back with these values.
  void release(ParameterId id) const;
  void refill(ParameterId id, const Tensor& values) const;

  // Looks up the tuned config of the experts' weights. Until then they run on default tiles.
  void find_tuned_tiles(const Notify& notify);
  ExpertTiles tiles(WeightFormat format, int64_t tokens) const;

  // The host's memory is committed as it is first written, and a device's at once.
  Cache new_cache(const CacheSize& size) const;
  // Writes the batch's keys, values and states into the cache, and draws from its head rows.
  std::vector<DrawnToken> sample(const BatchLayout& batch, const Cache& cache,
                                 std::span<const Draw> draws, RoutingTrace* trace = nullptr) const;

 private:
  size_t index_of(ParameterId id, int64_t segment) const {
    return segment == 0 ? id : later_segments_[id] + segment - 1;
  }
  // Flat values as the matrices of the parameter's segments.
  std::vector<Tensor> segments_of(ParameterId id, const Tensor& values) const;
  bool is_sharded(ParameterId id) const { return sharded_ && sharded_->shares()[id].defined(); }
  void keep_share(ParameterId id, const Tensor& values);
  void pack(ParameterId id, const Tensor& master, Weight& weight) const;
  ExpertShape own_experts() const { return held_experts(architecture_->experts, mesh_.place); }
  Quantised quantised(ParameterId id, const Tensor& master) const;

  std::shared_ptr<const Architecture> architecture_;
  std::shared_ptr<const Backend> backend_;
  Mesh mesh_;
  Shard shard_;
  std::shared_ptr<Dispatcher> dispatcher_;
  std::shared_ptr<const DomainShares> domain_shares_;
  std::shared_ptr<ShardedWeights> sharded_;
  std::vector<Weight> weights_;  // By parameter, and then the segments after each one's first.
  std::vector<size_t> later_segments_;
  std::vector<Tensor> rope_frequencies_;
  std::vector<std::optional<WeightFormat>> formats_;
  std::map<WeightFormat, TileTable> tile_tables_;
  int64_t version_ = 0;
};

}  // namespace samestep
