#include "rollout/decoder.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <limits>

#include "model/forward.h"
#include "model/vocabulary.h"

namespace samestep {
namespace {

std::vector<const void*> addresses_of(const Model& model, const Cache& cache) {
  std::vector<const void*> addresses;
  const auto add = [&](const Tensor& tensor) {
    if (tensor.defined()) addresses.push_back(tensor.const_data_ptr());
  };
  std::ranges::for_each(model.weights(), add, &Weight::values);
  std::ranges::for_each(model.weights(), add, &Weight::scales);
  std::ranges::for_each(cache, add);
  return addresses;
}

constexpr int64_t kOtherWork = std::numeric_limits<int32_t>::max();

// An idle rank has 0.
int64_t decode_rows(const Work& work) {
  const int64_t rows = work.batch.rows();
  const bool decodes = std::ssize(work.batch.head_rows) == rows && std::ssize(work.draws) == rows;
  return decodes ? rows : kOtherWork;
}

enum Staging : uint8_t { kReady, kMoved, kNoRoom };

}  // namespace

DecodeLimits decode_limits(const Architecture& model, const Place& place,
                           const SamplerLimits& limits) {
  DecodeLimits decode{.rows = std::min(limits.max_batch_sequences, limits.max_batch_tokens),
                      .context_tokens = limits.max_sequence_tokens,
                      .vocab = model.vocab};
  for (const Block& block : model.blocks) {
    const auto [shape, state_values] = block.layer->cache_entry(place);
    decode.is_recurrent |= state_values > 0;
    if (shape) decode.window = std::max(decode.window, shape->window);
    if (shape && shape->group() >= decode.attention.group()) decode.attention = *shape;
  }
  return decode;
}

Decoder::Decoder(const Model& model, const SamplerLimits& limits, int64_t route_ids_per_row)
    : model_(model), records_routes_(route_ids_per_row > 0) {
  const Architecture& architecture = model.architecture();
  DecodeLimits decode = decode_limits(architecture, model.mesh().place, limits);
  decode.route_ids_per_row = route_ids_per_row;
  buffers_ = model.backend().new_decode_buffers(decode);
  const auto can_decode = [&](const Block& block) {
    return block.layer->can_decode_in(*buffers_, model.mesh().place);
  };
  if (buffers_ && !std::ranges::all_of(architecture.blocks, can_decode)) buffers_.reset();
  const Layout& layout = model.mesh().place.layout;
  if (layout.tensor * layout.expert > 1 && !can_capture_collectives()) buffers_.reset();
}

// Without graphs, ranks would gain nothing from agreeing on each step.
bool Decoder::can_capture_collectives() const {
  const Mesh& mesh = model_.mesh();
  const Layout& layout = mesh.place.layout;
  const int64_t span = layout.expert * layout.expert_tensor;
  if (span % layout.tensor != 0 && layout.tensor % span != 0) return false;
  const at::Device device = model_.backend().device();
  const bool is_able =
      buffers_ && mesh.tensor.sends_directly(device) && mesh.experts.sends_directly(device) &&
      (model_.dispatcher() == nullptr || model_.dispatcher()->has_fixed_messages());
  // A card that has failed a self-check may have other buckets.
  const int64_t own = is_able ? buffers_->most_captured_rows() : 0;
  const int64_t most = most_among_ranks(Question::kLimit, own);
  return -most_among_ranks(Question::kLimit, -own) == most && most > 0;
}

// One kind of group lies within the other, so this reaches every rank that shares a collective.
int64_t Decoder::most_among_ranks(Question question, int64_t own) const {
  const auto ask = [&](const RankGroup& ranks) {
    const Counts said =
        to_vector<int64_t>(ranks.gather(at::tensor({static_cast<int64_t>(question), own})));
    for (size_t i = 0; i < said.size(); i += 2) {
      // A rank that has failed in mid-step begins another, and must not be misread.
      if (said[i] != static_cast<int64_t>(question)) throw LostContact("Samplers are out of step");
      own = std::max(own, said[i + 1]);
    }
  };
  const Mesh& mesh = model_.mesh();
  const Layout& layout = mesh.place.layout;
  const bool spans_tensor_ranks = layout.expert_tensor == 1 && layout.expert > layout.tensor;
  if (layout.tensor > 1 && !spans_tensor_ranks) ask(mesh.tensor);
  if (layout.expert * layout.expert_tensor > layout.tensor) ask(mesh.experts);
  return own;
}

bool Decoder::stage(const Work& work, const Cache& cache) {
  if (!buffers_) return false;
  // Tensor ranks have the same work.
  const int64_t own = decode_rows(work);
  const int64_t most =
      model_.dispatcher() != nullptr ? most_among_ranks(Question::kRows, own) : own;
  if (most == 0 || most == kOtherWork) return false;
  const int64_t rows = buffers_->bucket_of(most);
  const BatchLayout& batch = work.batch;
  const bool fits = buffers_->stage({batch.tokens, batch.attention, batch.recurrence,
                                     own_draws(model_, rows, work.draws), rows,
                                     own_logit_rows(model_, rows), &batch.windowed()});
  std::vector<const void*> addresses = addresses_of(model_, cache);
  const Staging staging = addresses == addresses_ ? kReady : kMoved;
  const int64_t worst = most_among_ranks(Question::kStaging, fits ? staging : kNoRoom);
  if (worst == kMoved) {
    buffers_->forget_graphs();
    addresses_ = std::move(addresses);
  }
  return worst != kNoRoom;
}

// A step counts its traffic once, whether it is launched, rehearsed or replayed.
void Decoder::run(const Cache& cache) {
  Dispatcher* dispatcher = model_.dispatcher();
  const auto take_traffic = [&] {
    return dispatcher != nullptr ? dispatcher->take_traffic() : Traffic();
  };
  const Traffic before = take_traffic();
  Traffic& own = traffic_[buffers_->tokens().size(0)];
  buffers_->run(
      [&] {
        launch(cache);
        own = take_traffic();
      },
      [this](bool holds) { return most_among_ranks(Question::kGraph, holds ? 1 : 0) > 0; });
  if (dispatcher != nullptr) dispatcher->add_traffic(before + own);
}

void Decoder::launch(const Cache& cache) const {
  const c10::NoGradGuard no_gradients;
  const Tensor tokens = buffers_->tokens();
  const int64_t rows = tokens.size(0);
  const Batch batch{rows,
                    tokens,
                    /*head_rows=*/{},
                    rope_tables(model_, buffers_->positions()),
                    buffers_,
                    /*padded_rows=*/rows};
  RoutingTrace trace;
  const Tensor hidden = forward(model_, batch, {&cache, records_routes_ ? &trace : nullptr});
  buffers_->draw(own_logits(model_, hidden), records_routes_ ? routes_by_row(trace) : Tensor());
}

Sampled Decoder::collect() const {
  Sampled sampled = buffers_->collect();
  sampled.drawn = join_drawn(model_, std::move(sampled.drawn));
  return sampled;
}

}  // namespace samestep
