#include "ops/cuda/backend.h"

#include <cstring>

#include "kernels/cuda/product_tiles.h"

namespace samestep::cuda {

ExpertTiles CudaBackend::default_tiles(const ExpertShape& shape, WeightFormat format,
                                       int64_t tokens) const {
  return fit_tiles(cuda::default_tiles(shape, format, tokens), format, platform_.card.shared_bytes);
}

std::vector<ExpertTiles> CudaBackend::tile_candidates(const ExpertShape& /*shape*/,
                                                      WeightFormat format) const {
  return candidate_tiles(format, platform_.card.shared_bytes);
}

bool CudaBackend::head_takes(const Tensor& logits) const {
  return platform_.takes(Path::kHead,
                         logits.is_contiguous() && supports_vocabulary(logits.size(1)));
}

Logits CudaBackend::as_logits(const Tensor& logits) const {
  return {platform_.data(logits), logits.size(0), logits.size(1)};
}

Tensor CudaBackend::score(const Tensor& logits, const Tensor& targets,
                          const SamplingFilter& filter) const {
  if (!head_takes(logits)) return Backend::score(logits, targets, filter);
  const Tensor ids = plain(targets);
  Tensor scores = platform_.empty({logits.size(0), 2});
  platform_.kernels.score(as_logits(logits), filter, platform_.data<int64_t>(ids),
                          platform_.data(scores), platform_.stream());
  return scores;
}

void CudaBackend::differentiate_score(const Tensor& logits, const Tensor& targets,
                                      const SamplingFilter& filter, const Tensor& gradient) const {
  if (!head_takes(logits)) {
    return Backend::differentiate_score(logits, targets, filter, gradient);
  }
  differentiate_score(logits, targets, filter, gradient, {});
}

void CudaBackend::differentiate_score(const Tensor& logits, const Tensor& targets,
                                      const SamplingFilter& filter, const Tensor& gradient,
                                      const Tensor& d_logits) const {
  const Tensor ids = plain(targets);
  const Tensor d_scores = plain(gradient);
  platform_.kernels.differentiate_score(as_logits(logits), filter, platform_.data<int64_t>(ids),
                                        platform_.data(d_scores),
                                        platform_.data<uint16_t>(d_logits), platform_.stream());
}

std::vector<DrawnToken> CudaBackend::draw(const Tensor& logits, std::span<const Draw> draws) const {
  if (!head_takes(logits) || draws.empty()) return Backend::draw(logits, draws);
  std::vector<DrawnToken> drawn(draws.size());
  const auto bytes = std::as_writable_bytes(std::span(drawn));
  const Tensor asked = platform_.upload_bytes(std::as_bytes(draws));
  const Tensor answers = platform_.empty({std::ssize(bytes)}, at::kByte);
  platform_.kernels.draw(as_logits(logits), platform_.data<Draw>(asked), std::ssize(draws),
                         platform_.data<DrawnToken>(answers), platform_.stream());
  const Tensor on_host = answers.cpu();
  std::memcpy(bytes.data(), on_host.data_ptr(), bytes.size());
  return drawn;
}

void CudaBackend::adamw(const AdamWStep& step, const AdamWState& state,
                        const Tensor& gradient) const {
  const bool is_padded = state.is_split() && !state.weight->values.is_contiguous();
  if (is_padded || !platform_.takes(Path::kOptimizer)) return Backend::adamw(step, state, gradient);
  AdamWArrays arrays{gradient.numel(), nullptr, platform_.data(gradient),
                     platform_.data(state.mean), platform_.data(state.mean_square)};
  if (state.is_split()) {
    arrays.weight = platform_.data<uint16_t>(state.weight->values);
    arrays.distances = platform_.data<int16_t>(state.master);
  } else {
    arrays.master = platform_.data(state.master);
  }
  platform_.kernels.adamw(step, arrays, platform_.stream());
}

}  // namespace samestep::cuda
