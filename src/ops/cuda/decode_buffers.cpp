#include "ops/decode_buffers.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <bit>

#include "ops/cuda/backend.h"
#include "ops/cuda/decode_graphs.h"
#include "ops/cuda/decode_ops.h"

namespace samestep::cuda {
namespace {

// The inputs in buffer order. Only the last grows with the contexts, so the others never move.
enum Input : uint8_t {
  kTokens,
  kPositions,
  kSlots,
  kTrunks,
  kDraws,
  kAttentionRows,
  kTasks,
  kRuns,
  kInputs
};

constexpr int64_t kAlignment = 16;
constexpr int64_t kForksOfAContext = 8;  // Each leaves a tile partly filled.

int64_t most_spans(const DecodeLimits& limits) {
  return ceil_div(limits.context_tokens, kSpanKeys);
}

int64_t most_input_bytes(const DecodeLimits& limits) {
  const int64_t tiles = ceil_div(limits.context_tokens, kTileSlots) + kForksOfAContext;
  const size_t of_a_row = 3 * sizeof(int64_t) + sizeof(Trunk) + sizeof(Draw) +
                          sizeof(AttentionRow) + most_spans(limits) * sizeof(QueryTask) +
                          tiles * sizeof(KeyRun);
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

// A step on the host. A row that pads it has no context, and writes to no cache.
struct PaddedStep {
  PaddedStep(const DecodeInputs& step, bool is_recurrent, const AttentionOptions& options)
      : tokens(step.tokens.begin(), step.tokens.end()),
        positions(step.attention.positions()),
        slots(step.attention.slots),
        draws(step.draws.begin(), step.draws.end()),
        attention(step.attention, options) {
    if (is_recurrent) std::ranges::transform(step.recurrence, std::back_inserter(trunks), trunk_of);
    for (int64_t row = std::ssize(draws); row < step.padded_draws; ++row)
      draws.push_back({row, {.temperature = 0}});
    for (int64_t row = std::ssize(tokens); row < step.padded_rows; ++row) {
      tokens.push_back(0);
      positions.push_back(0);
      slots.push_back(-1);
      if (is_recurrent) trunks.push_back({row, 1});
      attention.rows.emplace_back();
    }
  }

  std::vector<int64_t> tokens;
  std::vector<int64_t> positions;
  std::vector<int64_t> slots;
  std::vector<Trunk> trunks;
  std::vector<Draw> draws;
  AttentionPlan attention;
};

class Buffers final : public DecodeBuffers {
 public:
  Buffers(const Platform& platform, const DecodeLimits& limits)
      : platform_(platform),
        limits_(limits),
        graphs_(platform, limits),
        inputs_(platform.empty({most_input_bytes(limits)}, at::kByte)),
        results_(platform.empty({drawn_bytes(limits.rows) + route_bytes(limits, limits.rows)},
                                at::kByte)) {}

  bool supports(const AttentionShape& shape) const override {
    return has(Path::kHeadNormRope) && has(Path::kAttention) && has(Path::kSplitAttention) &&
           cuda::supports(shape);
  }
  bool supports(const MambaShape& shape) const override {
    return has(Path::kMamba) && cuda::supports(shape);
  }
  bool supports(const DeltaShape& shape) const override {
    return has(Path::kDeltaRule) && cuda::supports(shape);
  }

  int64_t most_captured_rows() const override { return graphs_.most_rows(); }
  int64_t bucket_of(int64_t rows) const override { return graphs_.bucket_of(rows); }
  void forget_graphs() override { graphs_.forget(); }

  bool stage(const DecodeInputs& inputs) override {
    rows_ = std::ssize(inputs.tokens);
    draws_ = std::ssize(inputs.draws);
    const int64_t padded_rows = inputs.padded_rows;
    if (padded_rows > limits_.rows) return false;
    const int64_t each = std::min(platform_.partials_per_row(padded_rows), most_spans(limits_));
    PaddedStep step(inputs, limits_.is_recurrent, {true, limits_.attention.group(), each});
    if (!step.attention.whole.empty()) return false;
    step.attention.split.resize(padded_rows * each);  // A task makes at least one partial result.
    return upload({as_bytes(step.tokens), as_bytes(step.positions), as_bytes(step.slots),
                   as_bytes(step.trunks), as_bytes(step.draws), as_bytes(step.attention.rows),
                   as_bytes(step.attention.split), as_bytes(step.attention.runs)});
  }

  void run(const std::function<void()>& launch, const OnAnyRank& on_any_rank) override {
    graphs_.run(count_of<int64_t>(kTokens),
                {launch, std::bind_front(&Buffers::rehearse, this), on_any_rank});
  }

  Tensor tokens() const override { return input(kTokens).view(at::kLong); }
  Tensor positions() const override { return input(kPositions).view(at::kLong); }

  Tensor attention(const Tensor& qkv, const AttentionShape& shape, const HeadSteps& steps,
                   const Tensor& kv_store) const override {
    const Tensor queries = rotate_into_store(platform_, plain_bf16(qkv), shape, steps, kv_store,
                                             input(kSlots).view(at::kLong));
    const AttentionTasks tasks{input(kAttentionRows), input(kRuns), inputs_.narrow(0, 0, 0),
                               input(kTasks), count_of<QueryTask>(kTasks)};
    return attend_in_store(platform_, queries, shape, tasks, kv_store);
  }

  Tensor mamba(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
               const Tensor& state_store) const override {
    Tensor out = platform_.empty({projected.size(0), shape.inner()});
    step_trunks(platform_, plain_bf16(projected), shape, weights, input(kTrunks), state_store, out);
    return out;
  }

  Tensor delta_rule(const Tensor& qkv, const Tensor& gates, const DeltaShape& shape,
                    const DeltaWeights& weights, const Tensor& state_store) const override {
    Tensor out = platform_.empty({qkv.size(0), shape.inner()});
    step_trunks(platform_, {plain_bf16(qkv), plain_bf16(gates), out}, shape, weights,
                input(kTrunks), state_store);
    return out;
  }

  void draw(const Tensor& logits, const Tensor& routes) const override {
    platform_.kernels.draw({platform_.data(logits), logits.size(0), logits.size(1)},
                           platform_.data<Draw>(input(kDraws)), count_of<Draw>(kDraws),
                           platform_.data<DrawnToken>(results_), platform_.stream());
    if (limits_.route_ids_per_row > 0) routes_in(results_, routes.size(0)).copy_(routes.flatten());
  }

  Sampled collect() const override {
    const Tensor on_host =
        results_.narrow(0, 0, drawn_bytes(count_of<Draw>(kDraws)) + route_bytes(limits_, rows_))
            .cpu();
    const auto* drawn = static_cast<const DrawnToken*>(on_host.const_data_ptr());
    const Tensor routes = routes_in(on_host, rows_);
    const auto* ids = routes.const_data_ptr<int16_t>();
    return {{drawn, drawn + draws_}, {ids, ids + routes.numel()}};
  }

 private:
  bool has(Path path) const { return platform_.paths.has(path); }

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

  // Writing keys twice does no harm, but a recurrent state must advance only once.
  std::vector<int64_t> rehearse(const std::function<void()>& run) const {
    constexpr int64_t kFields = sizeof(Trunk) / sizeof(int64_t);
    const Tensor trunks = input(kTrunks).view(at::kLong);
    const Tensor staged = trunks.clone();
    trunks.slice(0, offsetof(Trunk, to_slot) / sizeof(int64_t), {}, kFields).fill_(kNoState);
    results_.zero_();
    try {
      run();
    } catch (...) {  // Not a scope guard, as this copy throws too if the card has failed.
      trunks.copy_(staged);
      throw;
    }
    trunks.copy_(staged);
    const auto [drawn, routes] = collect();
    std::vector<int64_t> results(routes.begin(), routes.end());
    for (const auto [token, logprob] : drawn)
      results.insert(results.end(), {token, std::bit_cast<int32_t>(logprob)});
    return results;
  }

  Tensor input(Input which) const {
    return inputs_.narrow(0, places_[which].begin, places_[which].size);
  }

  template <class T>
  int64_t count_of(Input which) const {
    return places_[which].size / int64_t{sizeof(T)};
  }

  Tensor routes_in(const Tensor& results, int64_t rows) const {
    return results.narrow(0, drawn_bytes(count_of<Draw>(kDraws)), route_bytes(limits_, rows))
        .view(at::kShort);
  }

  const Platform& platform_;
  DecodeLimits limits_;
  DecodeGraphs graphs_;
  Tensor inputs_;
  Tensor results_;
  std::array<Interval, kInputs> places_;  // This and the rest are the staged step's.
  int64_t rows_ = 0;                      // These two leave padding out.
  int64_t draws_ = 0;
};

}  // namespace

std::unique_ptr<DecodeBuffers> CudaBackend::new_decode_buffers(const DecodeLimits& limits) const {
  if (!platform_.paths.has(Path::kDecodeBuffers) || !platform_.paths.has(Path::kHead) ||
      !supports_vocabulary(limits.vocab))
    return nullptr;
  return std::make_unique<Buffers>(platform_, limits);
}

}  // namespace samestep::cuda
