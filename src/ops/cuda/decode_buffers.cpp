#include "ops/decode_buffers.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>

#include "ops/cuda/backend.h"
#include "ops/cuda/decode_ops.h"

namespace samestep::cuda {
namespace {

// The inputs in buffer order. Only the last grows with the contexts, so the others never move.
enum Input : uint8_t { kTokens, kRopeTable, kTrunks, kDraws, kPages, kInputs };

constexpr int64_t kAlignment = 16;
constexpr int64_t kForksOfAContext = 8;  // Each leaves a tile partly filled.

int64_t most_input_bytes(const DecodeLimits& limits) {
  const int64_t tiles = ceil_div(limits.context_tokens, kTileSlots) + kForksOfAContext;
  const size_t of_a_row = sizeof(int64_t) + limits.rope_values_per_row * sizeof(float) +
                          sizeof(Trunk) + sizeof(Draw) + (1 + tiles) * PageTable::kEntryBytes;
  return limits.rows * static_cast<int64_t>(of_a_row) + kInputs * kAlignment;
}

// The results are the drawn tokens, then the routes.
int64_t drawn_bytes(int64_t draws) { return draws * int64_t{sizeof(DrawnToken)}; }

int64_t route_bytes(const DecodeLimits& limits, int64_t rows) {
  return rows * limits.route_ids_per_row * int64_t{sizeof(RouteRecord::value_type)};
}

template <class T>
std::span<const std::byte> as_bytes(const std::vector<T>& values) {
  return std::as_bytes(std::span(values));
}

class Buffers final : public DecodeBuffers {
 public:
  Buffers(const Platform& platform, EnabledPaths paths, const DecodeLimits& limits)
      : platform_(platform),
        paths_(paths),
        limits_(limits),
        inputs_(platform.empty({most_input_bytes(limits)}, at::kByte)),
        results_(platform.empty({drawn_bytes(limits.rows) + route_bytes(limits, limits.rows)},
                                at::kByte)) {}

  bool supports(const AttentionShape& shape) const override {
    return paths_.has(Path::kPagedAttention) && cuda::supports(shape);
  }
  bool supports(const MambaShape& shape) const override {
    return paths_.has(Path::kMambaStep) && cuda::supports(shape);
  }

  bool stage(const DecodeInputs& step) override {
    rows_ = std::ssize(step.tokens);
    draws_ = std::ssize(step.draws);
    std::vector<Trunk> trunks(step.recurrence.size());
    std::ranges::transform(step.recurrence, trunks.begin(), trunk_of);
    return std::max(rows_, draws_) <= limits_.rows &&
           upload({std::as_bytes(step.tokens), bytes_of(step.rope_tables), as_bytes(trunks),
                   std::as_bytes(step.draws), as_bytes(PageTable(step.attention).words)});
  }

  Tensor tokens() const override { return input(kTokens).view(at::kLong); }

  Tensor rope_tables() const override { return input(kRopeTable).view(at::kFloat); }

  Tensor attention(const Tensor& qkv, const AttentionShape& shape,
                   const Tensor& kv_store) const override {
    return attend_paged(platform_, plain(qkv), shape, {input(kPages), limits_.context_tokens},
                        kv_store);
  }

  Tensor mamba(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
               const Tensor& state_store) const override {
    return step_trunks(platform_, plain(projected), shape, weights, input(kTrunks), state_store);
  }

  void draw(const Tensor& logits, const Tensor& routes) const override {
    platform_.kernels.draw({platform_.data(logits), logits.size(0), logits.size(1)},
                           platform_.data<Draw>(input(kDraws)), draws_,
                           platform_.data<DrawnToken>(results_), platform_.stream());
    if (limits_.route_ids_per_row > 0) routes_in(results_).copy_(routes.flatten());
  }

  Sampled collect() const override {
    const Tensor on_host =
        results_.narrow(0, 0, drawn_bytes(draws_) + route_bytes(limits_, rows_)).cpu();
    const auto* drawn = static_cast<const DrawnToken*>(on_host.const_data_ptr());
    const Tensor routes = routes_in(on_host);
    const auto* ids = routes.const_data_ptr<int16_t>();
    return {{drawn, drawn + draws_}, {ids, ids + routes.numel()}};
  }

 private:
  bool upload(const std::array<std::span<const std::byte>, kInputs>& parts) {
    int64_t end = 0;
    for (size_t i = 0; i < kInputs; ++i) {
      places_[i] = {round_up(end, kAlignment), std::ssize(parts[i])};
      end = places_[i].end();
    }
    if (end > inputs_.numel()) return false;
    // LibTorch reuses pinned memory only once its copy is done, even if this step fails.
    const Tensor host =
        at::empty({end}, at::TensorOptions(at::kByte).pinned_memory(inputs_.is_cuda()));
    for (size_t i = 0; i < kInputs; ++i) {
      std::ranges::copy(parts[i], bytes_of(host).begin() + places_[i].begin);
    }
    inputs_.narrow(0, 0, end).copy_(host, /*non_blocking=*/true);
    return true;
  }

  Tensor input(Input which) const {
    return inputs_.narrow(0, places_[which].begin, places_[which].size);
  }

  Tensor routes_in(const Tensor& results) const {
    return results.narrow(0, drawn_bytes(draws_), route_bytes(limits_, rows_)).view(at::kShort);
  }

  const Platform& platform_;
  EnabledPaths paths_;
  DecodeLimits limits_;
  Tensor inputs_;
  Tensor results_;
  std::array<Interval, kInputs> places_;  // This and the rest are the staged step's.
  int64_t rows_ = 0;
  int64_t draws_ = 0;
};

}  // namespace

std::unique_ptr<DecodeBuffers> CudaBackend::new_decode_buffers(const DecodeLimits& limits) const {
  if (!paths_.has(Path::kHead) || !supports_vocabulary(limits.vocab)) return nullptr;
  return std::make_unique<Buffers>(platform_, paths_, limits);
}

}  // namespace samestep::cuda
