#include "model/model.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "model/files/model_weights.h"
#include "model/forward.h"
#include "model/vocabulary.h"
#include "ops/buffers.h"
#include "ops/tuning/look_up.h"

namespace samestep {

int64_t bytes_of_weight(const Parameter& parameter, const Slice& slice, Precision precision,
                        std::optional<WeightFormat> format) {
  const int64_t values = values_in(slice.boxes);
  if (!format) {
    const bool is_packed = parameter.is_product();
    return values *
           bytes_per_value(is_packed ? parameter.precision_under(precision) : Precision::kFloat32);
  }
  const int64_t columns = slice.shape.back();
  const int64_t scales = values / columns * ceil_div(columns, scale_block(*format).inputs);
  return values + scales * (format == WeightFormat::kMxFp8 ? 1 : int64_t{sizeof(float)});
}

Model::Model(std::shared_ptr<const Architecture> architecture,
             std::shared_ptr<const Backend> backend, Mesh mesh,
             std::shared_ptr<Dispatcher> dispatcher)
    : architecture_(std::move(architecture)),
      backend_(std::move(backend)),
      mesh_(std::move(mesh)),
      shard_(*architecture_, mesh_.place),
      dispatcher_(std::move(dispatcher)),
      domain_shares_(
          std::make_shared<DomainShares>(architecture_->table, shard_, mesh_, *backend_)),
      weights_(architecture_->table.parameters.size()),
      formats_(weights_.size()) {
  for (const Rope& rope : architecture_->ropes)
    rope_frequencies_.push_back(backend_->upload(at::tensor(rope.frequencies)));
  for (const Slice& slice : shard_.slices) {
    later_segments_.push_back(weights_.size());
    weights_.resize(weights_.size() + slice.segments - 1);
  }
  if (mesh_.place.layout.shard_weights) sharded_ = std::make_shared<ShardedWeights>(*this);
}

std::vector<Tensor> Model::segments_of(ParameterId id, const Tensor& values) const {
  const Slice& slice = shard_.slices[id];
  if (slice.segments == 1) return {values.view(slice.shape)};
  std::vector<Tensor> matrices;
  for (int64_t used = 0; const Box& box : slice.boxes) {
    matrices.push_back(values.view(-1)
                           .narrow(0, std::exchange(used, used + box.values()), box.values())
                           .view({box.rows.size, box.columns.size}));
  }
  return matrices;
}

void Model::set_gradient(ParameterId id, const Tensor& gradient) {
  for (int64_t segment = 0; const Tensor& matrix : segments_of(id, gradient))
    weights_[index_of(id, segment++)].gradient = matrix;
}

void Model::load(const ModelSource& source, EightBit eight_bit) {
  ModelWeights weights(*architecture_, source);
  const ParameterReader& reader = weights.unadapted();
  begin_version();
  for (ParameterId id = 0; id < shard_.slices.size(); ++id) {
    const Parameter& parameter = architecture_->table.parameters[id];
    const bool is_adapter = parameter.role == Role::kAdapter;
    if (is_adapter && !parameter.frozen) continue;
    if (eight_bit == EightBit::kKeep && !is_adapter && parameter.is_quantisable &&
        reader.is_quantised(id)) {
      backend_->pack(reader.read_quantised(id).to(backend_->device()), weights_[id]);
    } else if (const Slice& slice = shard_.slices[id]; slice.is_held()) {
      const Boxes& boxes = is_sharded(id) ? domain_shares_->share(id) : slice.boxes;
      const Tensor values = at::empty({values_in(boxes)}, at::kFloat);
      weights.read(id, boxes, values);
      is_sharded(id) ? keep_share(id, values) : set(id, values.to(backend_->device()));
    }
  }
}

void Model::pack(ParameterId id, const Tensor& master, Weight& weight) const {
  const Parameter& parameter = architecture_->table.parameters[id];
  const Precision precision = parameter.precision_under(backend_->precision());
  if (formats_[id]) {
    backend_->pack(quantised(id, master), weight);
  } else if (parameter.is_product()) {
    backend_->pack(master, precision, weight);
  } else {
    hold(master, precision, weight);
    if (parameter.offset != 0) weight.values.add_(parameter.offset);
  }
}

void Model::set(ParameterId id, const Tensor& values) {
  for (int64_t segment = 0; const Tensor& matrix : segments_of(id, values))
    pack(id, matrix, weights_[index_of(id, segment++)]);
}

void Model::set_shares(const ParameterValues& shares) {
  ParameterValues partial;
  for (const auto& [id, values] : shares) {
    if (architecture_->table.parameters[id].frozen || !shard_.slices[id].is_held()) continue;
    if (is_sharded(id)) {
      keep_share(id, values);
    } else if (domain_shares_->is_shared(id)) {
      partial.emplace_back(id, values);
    } else {
      set(id, values);
    }
  }
  for (const auto& [id, values] : domain_shares_->gather(partial)) set(id, values);
}

// The weight is packed once, for its shape and layout. From then on it only borrows memory.
void Model::keep_share(ParameterId id, const Tensor& values) {
  sharded_->shares()[id].copy_(values);
  if (weights_[id].values.defined()) return;
  set(id, recycled_on(backend_->device(), shard_.slices[id].shape).zero_());
  release(id);
}

void Model::release(ParameterId id) const {
  for (int64_t segment = 0; segment < shard_.slices[id].segments; ++segment)
    release_storage(weight(id, segment).values);
}

void Model::refill(ParameterId id, const Tensor& values) const {
  for (int64_t segment = 0; const Tensor& matrix : segments_of(id, values)) {
    Weight handles = weight(id, segment++);
    reclaim_storage(handles.values);
    pack(id, matrix, handles);
  }
}

void Model::use_unit(size_t unit, std::optional<size_t> next) const {
  if (sharded_) sharded_->use(*this, unit, next);
}

void Model::end_pass() const {
  if (sharded_) sharded_->release(*this);
}

// From the values that the trainer computes with. As in a checkpoint, no block spans two tensors.
Quantised Model::quantised(ParameterId id, const Tensor& master) const {
  const Tensor rounded = recycled_as(recycled_as(master, at::kBFloat16), at::kFloat);
  if (rounded.dim() > 2) return backend_->quantise(rounded, *formats_[id]);
  std::vector<Tensor> codes;
  std::vector<Tensor> scales;
  Interval stored;
  Interval held;
  for (const StoredTensor& part : architecture_->table.parameters[id].parts) {
    stored = {stored.end(), part.rows};
    held = {held.end(), shard_.slices[id].rows_within(stored)};
    const Quantised piece =
        backend_->quantise(rounded.narrow(0, held.begin, held.size), *formats_[id]);
    codes.push_back(piece.codes);
    scales.push_back(piece.scales);
  }
  return {*formats_[id], at::cat(codes), at::cat(scales)};
}

std::vector<Tensor> Model::tensors() const {
  std::vector<Tensor> all;
  for (ParameterId id = 0; id < shard_.slices.size(); ++id) {
    if (is_sharded(id)) all.push_back(sharded_->shares()[id]);
    for (int64_t i = 0; !is_sharded(id) && i < shard_.slices[id].segments; ++i)
      all.insert(all.end(), {weight(id, i).values, weight(id, i).scales});
  }
  return all;
}

int64_t Model::bytes_to_load() const {
  int64_t values = 0;
  for (ParameterId id = 0; id < shard_.slices.size(); ++id) {
    if (!is_sharded(id) && !weights_[id].values.defined())
      values += values_in(shard_.slices[id].boxes);
  }
  return values * bytes_per_value(backend_->precision());
}

void Model::find_tuned_tiles(const Notify& notify) {
  for (const RoutedLayer& layer : architecture_->routed) {
    const WeightFormat format = weights_[layer.up].format;
    if (!shard_.slices[layer.up].is_held() || tile_tables_.contains(format)) continue;
    tile_tables_[format] = look_up_tiles(own_experts(), format, notify, backend_->device_name());
  }
}

ExpertTiles Model::tiles(WeightFormat format, int64_t tokens) const {
  const auto found = tile_tables_.find(format);
  const bool is_tuned = found != tile_tables_.end() && !found->second.empty();
  return is_tuned ? tiles_for(found->second, own_experts(), tokens)
                  : backend_->default_tiles(own_experts(), format, tokens);
}

Cache Model::new_cache(const CacheSize& size) const {
  Cache cache;
  for (const Block& block : architecture_->blocks) {
    const auto [keys_and_values, state_values] = block.layer->cache_entry(mesh_.place);
    Tensor& store = cache.emplace_back();
    if (keys_and_values && !block.cache_owner) {
      store = backend_->new_kv_store(*keys_and_values,
                                     keys_and_values->window > 0 ? size.window_tiles : size.tiles);
    }
    if (state_values > 0) store = backend_->new_store({size.state_slots, state_values}, at::kFloat);
  }
  return cache;
}

std::vector<DrawnToken> Model::sample(const BatchLayout& batch, const Cache& cache,
                                      std::span<const Draw> draws, RoutingTrace* trace) const {
  const c10::NoGradGuard no_gradients;
  const Batch uploaded = upload_batch(*this, batch);
  const Tensor hidden = forward(*this, uploaded, {&cache, trace});
  const std::vector<Draw> own = own_draws(*this, hidden.size(0), draws);
  return join_drawn(*this, backend_->draw(own_logits(*this, hidden), own));
}

}  // namespace samestep
