#include "ops/adamw_state.h"

#include "ops/backend.h"
#include "ops/buffers.h"

namespace samestep {
namespace {

constexpr int32_t kTie = 1 << 15;

// Calls body(part), where part(array) is a piece of a flat array. That bounds the temporaries.
template <class Body>
void in_pieces(const Tensor& like, const Body& body) {
  const int64_t piece = like.is_cpu() ? 1 << 17 : 1 << 24;
  for (int64_t at = 0; at < like.numel(); at += piece)
    body([&](const Tensor& array) { return array.slice(0, at, at + piece); });
}

}  // namespace

AdamWState AdamWState::on(at::Device device, int64_t values, Weight* weight) {
  return {lasting_on(device, {values}, weight != nullptr ? at::kShort : at::kFloat),
          lasting_on(device, {values}), lasting_on(device, {values}), weight};
}

Tensor AdamWState::whole_master(const Backend& ops) const {
  if (!is_split()) return master;
  Tensor values = ops.unpack(*weight).view(-1);
  in_pieces(values, [&](const auto& part) {
    const Tensor distance = part(master).to(at::kInt);
    part(values).view(at::kInt).add_(distance.masked_fill_(part(mean_square).signbit(), kTie));
  });
  return values;
}

Tensor AdamWState::unsigned_mean_square() const {
  if (!is_split()) return mean_square;
  return recycled_beside(mean_square, mean_square.sizes()).copy_(mean_square).abs_();
}

void AdamWState::split(const Backend& ops, const Tensor& values) const {
  ops.pack(values, Precision::kBfloat16, *weight);
  in_pieces(values, [&](const auto& part) {
    const Tensor whole = part(values.view(-1));
    const Tensor rounded = whole.to(at::kBFloat16).to(at::kFloat);
    const Tensor distance = whole.view(at::kInt).sub(rounded.view(at::kInt));
    const Tensor is_tie = distance.eq(kTie);
    part(master).copy_(distance.masked_fill_(is_tie, -kTie));
    part(mean_square).abs_().mul_(is_tie.to(at::kFloat).mul_(-2).add_(1));
  });
}

}  // namespace samestep
