#include "model/model.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "model/parameter_files.h"
#include "model/rope.h"
#include "ops/autograd.h"

namespace samestep {
namespace {

Tensor rope_turns(const Architecture& architecture, const Batch& batch) {
  const int64_t width = architecture.attention.head_dim;
  Tensor turns = at::empty({batch.rows(), width}, at::kFloat);
  for (const Segment& segment : batch.attention.segments) {
    for (int64_t i = 0; i < segment.rows; ++i) {
      write_rope_turns(architecture.rope_frequencies, segment.position + i,
                       turns.data_ptr<float>() + (segment.row + i) * width);
    }
  }
  return turns;
}

// A lone product or sum rounds the same in ATen's vector and tail code, so it may stand in forward.
Tensor scaled(const Tensor& x, float scale) { return scale == 1 ? x : x.mul(scale); }

// Runs blocks over one batch. Cheap to copy, so that a checkpoint can keep it for backward.
class Pass {
 public:
  Pass(const Model& model, const Batch& batch, const KvCache* cache)
      : model_(model),
        ops_(model.backend()),
        batch_(batch),
        cache_(cache),
        turns_(rope_turns(model.architecture(), batch)) {}

  Tensor norm(const Tensor& x, ParameterId weight) const {
    return ops_.rms_norm(x, model_.weight(weight), model_.architecture().norm_eps);
  }

  Tensor run(const Block& block, const Tensor& x) const {
    const auto mix = [&](const Tensor& residual) {
      return std::visit(
          [&](const auto& mixer) { return add_mixed(mixer, norm(x, block.norm), residual); },
          block.mixer);
    };
    const float scale = model_.architecture().branch_scale;
    return scale == 1 ? mix(x) : x.add(mix({}).mul(scale));
  }

 private:
  Tensor project(const Tensor& x, const Projection& projection, const Tensor& residual = {}) const {
    const Weight* bias = projection.bias ? &model_.weight(*projection.bias) : nullptr;
    return ops_.linear(x, model_.weight(projection.weight), bias, residual);
  }

  Tensor add_mixed(const AttentionMixer& mixer, const Tensor& x, const Tensor& residual) const {
    const AttentionShape& shape = model_.architecture().attention;
    Tensor qkv = project(x, mixer.qkv);
    if (mixer.head_norms) {
      qkv = ops_.head_norm(qkv, shape, model_.weight(mixer.head_norms->queries),
                           model_.weight(mixer.head_norms->keys), model_.architecture().norm_eps);
    }
    qkv = ops_.rope(qkv, shape, turns_);
    const Tensor store = cache_ != nullptr ? (*cache_)[mixer.kv_layer] : Tensor();
    return project(ops_.attention(qkv, shape, batch_.attention, store), mixer.out, residual);
  }

  Tensor add_mixed(const SwiGluMixer& mixer, const Tensor& x, const Tensor& residual) const {
    return project(ops_.swiglu(project(x, mixer.gate_up)), mixer.down, residual);
  }

  Tensor add_mixed(const ExpertMixer& mixer, const Tensor& x, const Tensor& residual) const {
    const Routes routes = ops_.route(project(x, mixer.router), mixer.routing);
    return ops_.experts(x, routes, model_.weight(mixer.gate_up), model_.weight(mixer.down),
                        residual);
  }

  const Model& model_;
  const Backend& ops_;
  const Batch& batch_;
  const KvCache* cache_;
  Tensor turns_;
};

}  // namespace

Model::Model(std::shared_ptr<const Architecture> architecture,
             std::shared_ptr<const Backend> backend)
    : architecture_(std::move(architecture)),
      backend_(std::move(backend)),
      weights_(architecture_->table.parameters.size()) {}

void Model::load(const std::filesystem::path& folder) {
  const ParameterReader reader(architecture_->table, folder, kModelStem);
  refit([&](ParameterId id) { return reader.read(id); });
}

void Model::refit(const std::function<Tensor(ParameterId)>& master_of) {
  ++version_;
  for (ParameterId id = 0; id < weights_.size(); ++id) backend_->pack(master_of(id), weights_[id]);
}

KvCache Model::new_cache(int64_t tiles) const {
  KvCache cache(architecture_->kv_layers);
  for (Tensor& store : cache) store = backend_->new_kv_store(architecture_->attention, tiles);
  return cache;
}

std::vector<DrawnToken> Model::sample(const Batch& batch, const KvCache& cache,
                                      std::span<const Draw> draws) const {
  const c10::NoGradGuard no_gradients;
  return backend_->sample(forward(batch, &cache, false), weight(architecture_->head), draws);
}

Tensor Model::logprobs(const ScoringBatch& scored, const ScoringOptions& options) const {
  const Tensor hidden = forward(scored.batch, nullptr, options.activation_checkpointing);
  return backend_->logprobs(hidden, weight(architecture_->head), at::tensor(scored.targets),
                            options.filter, options.chunk_size);
}

Tensor Model::forward(const Batch& batch, const KvCache* cache, bool checkpointing) const {
  const Pass pass(*this, batch, cache);
  Tensor x = backend_->embed(at::tensor(batch.tokens), weight(architecture_->embedding));
  x = scaled(x, architecture_->embedding_scale);
  for (const Block& block : architecture_->blocks) {
    const auto run = [pass, &block](const Tensor& input) { return pass.run(block, input); };
    x = checkpointing ? checkpoint(run, x) : run(x);
  }
  x = pass.norm(x.index_select(0, at::tensor(batch.head_rows)), architecture_->final_norm);
  return scaled(x, architecture_->logit_scale);
}

}  // namespace samestep
