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

// The inputs in buffer order. Layers with a window have their own from kSlots on. Runs grow with
// the contexts, so what follows the first of them is placed after the most that there can be.
enum Input : uint8_t {
  kTokens,
  kPositions,
  kTrunks,
  kDraws,
  kSlots,
  kAttentionRows,
  kTasks,
  kRuns
};
constexpr size_t kAttentionInputs = kRuns + 1 - kSlots;
constexpr size_t kInputs = kRuns + 1 + kAttentionInputs;

constexpr int64_t kAlignment = 16;
constexpr int64_t kForksOfAContext = 8;  // Each leaves a tile partly filled.

int64_t most_spans(const DecodeLimits& limits) {
  return ceil_div(limits.context_tokens, kSpanKeys);
}

int64_t most_run_bytes(const DecodeLimits& limits) {
  return (ceil_div(limits.context_tokens, kTileSlots) + kForksOfAContext) * int64_t{sizeof(KeyRun)};
}

int64_t most_input_bytes(const DecodeLimits& limits) {
  const size_t of_attention = sizeof(int64_t) + sizeof(AttentionRow) +
                              most_spans(limits) * sizeof(QueryTask) + most_run_bytes(limits);
  const size_t of_a_row = 2 * sizeof(int64_t) + sizeof(Trunk) + sizeof(Draw) +
                          (limits.window > 0 ? 2 : 1) * of_attention;
  return limits.rows * static_cast<int64_t>(of_a_row) + int64_t{kInputs} * kAlignment;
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

using Parts = std::vector<std::span<const std::byte>>;

// A step on the host. A row that pads it has no context, and writes to no cache.
struct PaddedStep {
  PaddedStep(const DecodeInputs& step, bool is_recurrent)
      : tokens(step.tokens.begin(), step.tokens.end()),
        positions(step.attention.positions()),
        draws(step.draws.begin(), step.draws.end()) {
    if (is_recurrent) std::ranges::transform(step.recurrence, std::back_inserter(trunks), trunk_of);
    for (int64_t row = std::ssize(draws); row < step.padded_draws; ++row)
      draws.push_back({row, {.temperature = 0}});
    for (int64_t row = std::ssize(tokens); row < step.padded_rows; ++row) {
      tokens.push_back(0);
      positions.push_back(0);
      if (is_recurrent) trunks.push_back({row, 1});
    }
  }

  Parts parts() const {
    return {as_bytes(tokens), as_bytes(positions), as_bytes(trunks), as_bytes(draws)};
  }

  std::vector<int64_t> tokens;
  std::vector<int64_t> positions;
  std::vector<Trunk> trunks;
  std::vector<Draw> draws;
};

struct PaddedAttention {
  PaddedAttention(const AttentionLayout& layout, const AttentionOptions& options, int64_t rows)
      : slots(layout.slots), plan(layout, options) {
    slots.resize(rows, -1);
    plan.rows.resize(rows);
    plan.split.resize(rows * options.partials_per_row);  // A task makes at least one of them.
  }

  void add_to(Parts& parts) const {
    parts.insert(parts.end(),
                 {as_bytes(slots), as_bytes(plan.rows), as_bytes(plan.split), as_bytes(plan.runs)});
  }

  std::vector<int64_t> slots;
  AttentionPlan plan;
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
           cuda::supports(shape, platform_.card.shared_bytes);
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
    const int64_t rows = inputs.padded_rows;
    if (rows > limits_.rows) return false;
    const PaddedStep step(inputs, limits_.is_recurrent);
    Parts parts = step.parts();
    const PaddedAttention full(inputs.attention, options_for(rows, 0), rows);
    if (!full.plan.whole.empty()) return false;
    full.add_to(parts);
    if (limits_.window == 0) return upload(parts);
    const PaddedAttention windowed(*inputs.windowed, options_for(rows, limits_.window), rows);
    windowed.add_to(parts);
    return upload(parts);
  }

  void run(const std::function<void()>& launch, const OnAnyRank& on_any_rank) override {
    graphs_.run(count_of<int64_t>(kTokens),
                {launch, std::bind_front(&Buffers::rehearse, this), on_any_rank});
  }

  Tensor tokens() const override { return input(kTokens).view(at::kLong); }
  Tensor positions() const override { return input(kPositions).view(at::kLong); }

  Tensor attention(const Tensor& qkv, const AttentionShape& shape, const HeadSteps& steps,
                   const Tensor& kv_store) const override {
    const size_t skip = shape.window > 0 ? kAttentionInputs : 0;
    const Tensor queries = rotate_into_store(platform_, plain_bf16(qkv), shape, steps, kv_store,
                                             input(kSlots + skip).view(at::kLong));
    const AttentionTasks tasks{input(kAttentionRows + skip), input(kRuns + skip),
                               inputs_.narrow(0, 0, 0), input(kTasks + skip),
                               count_of<QueryTask>(kTasks + skip)};
    return attend_in_store(platform_, queries, shape, steps.sinks, tasks, kv_store);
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

  AttentionOptions options_for(int64_t rows, int64_t window) const {
    const int64_t spans = window > 0 ? ceil_div(window, kSpanKeys) + 1 : INT32_MAX;
    return {true, limits_.attention.group(),
            std::min({platform_.partials_per_row(rows), most_spans(limits_), spans}), window};
  }

  bool upload(const Parts& parts) {
    const int64_t room_for_runs =
        std::ssize(parts[kTokens]) / int64_t{sizeof(int64_t)} * most_run_bytes(limits_);
    int64_t end = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (i == kRuns + 1 && places_[kRuns].size > room_for_runs) return false;
      if (i == kRuns + 1) end = places_[kRuns].begin + room_for_runs;
      places_[i] = {round_up(end, kAlignment), std::ssize(parts[i])};
      end = places_[i].end();
    }
    if (end > inputs_.numel()) return false;
    // LibTorch reuses pinned memory only once its copy is done, even if this step fails.
    const Tensor host =
        at::empty({end}, at::TensorOptions(at::kByte).pinned_memory(inputs_.is_cuda()));
    for (size_t i = 0; i < parts.size(); ++i) {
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

  Tensor input(size_t which) const {
    return inputs_.narrow(0, places_[which].begin, places_[which].size);
  }

  template <class T>
  int64_t count_of(size_t which) const {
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
