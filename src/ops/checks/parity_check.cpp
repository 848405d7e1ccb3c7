#include "ops/checks/parity_check.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>

#include <map>

#include "core/error.h"
#include "ops/checks/check_inputs.h"
#include "ops/decode_buffers.h"

namespace samestep {
namespace {

// Runs some rows of a batch of one prompt and two samples. Each takes its own run of them.
using SamplerPass = std::function<Tensor(const Tensor& rows, std::span<const Interval> runs)>;

Interval all_but_last(Interval run) { return {run.begin, run.size - 1}; }
Interval last_of(Interval run) { return {run.end() - 1, 1}; }

std::vector<Interval> without_empty(std::vector<Interval> runs) {
  std::erase_if(runs, [](const Interval& run) { return run.size == 0; });
  return runs;
}

Tensor rows_of(const Tensor& all, std::span<const Interval> runs) {
  std::vector<Tensor> parts;
  for (const Interval& run : runs) parts.push_back(all.narrow(0, run.begin, run.size));
  return at::cat(parts);
}

class ParityTrial : CheckInputs {
 public:
  ParityTrial(const Backend& backend, const CheckSizes& sizes)
      : CheckInputs(backend, sizes, backend.activation_type()) {}

  std::string run(CheckedOp op) && {
    static const std::map<CheckedOp, void (ParityTrial::*)()> kCases{
        {CheckedOp::kRmsNorm, &ParityTrial::rms_norm},
        {CheckedOp::kHeadNormAndRope, &ParityTrial::heads},
        {CheckedOp::kProjection, &ParityTrial::projections},
        {CheckedOp::kFp32Linear, &ParityTrial::fp32_linear},
        {CheckedOp::kLinearByHead, &ParityTrial::linear_by_head},
        {CheckedOp::kRoute, &ParityTrial::route},
        {CheckedOp::kFrozenExperts, &ParityTrial::experts},
        {CheckedOp::kCachedAttention, &ParityTrial::attention},
        {CheckedOp::kDecodeStep, &ParityTrial::decode_step},
        {CheckedOp::kCachedMamba, &ParityTrial::mamba},
        {CheckedOp::kDeltaRule, &ParityTrial::delta_rule},
        {CheckedOp::kHead, &ParityTrial::head}};
    const c10::InferenceMode off(false);
    const c10::NoGradGuard no_gradients;
    if (kCases.contains(op)) (this->*kCases.at(op))();
    return faults_;
  }

 private:
  // `op` is given a function that cuts a batch's rows out of a tensor.
  void in_other_batches(const std::string& name, const auto& op) {
    const auto of_rows = [&](int64_t first) {
      return op([=](const Tensor& all) { return all.slice(0, first).clone(); });
    };
    const Tensor together = of_rows(0);
    for (const int64_t rows : {1, 17, 40}) {
      if (rows >= rows_ || of_rows(rows_ - rows).equal(together.slice(0, rows_ - rows))) continue;
      faults_ += concat("\n  ", name, " in a batch of ", rows, " differs");
    }
  }

  void rms_norm() {
    const Weight gain = held({sizes_.inputs});
    const Tensor x = random({rows_, sizes_.inputs});
    in_other_batches("rms_norm", [&](auto cut) { return ops_.rms_norm(cut(x), gain, 1, 1e-5F); });
  }

  void heads() {
    const AttentionShape& shape = sizes_.attention;
    const Tensor positions = random({rows_}).abs().mul(1e5).to(at::kLong);
    const Tensor frequencies = random({shape.head_dim / 2});
    const Tensor qkv = activations({rows_, shape.width()});
    const Weight norm = held({shape.head_dim});
    in_other_batches("head_norm and rope", [&](auto cut) {
      const Tensor table = ops_.rope_table(cut(positions), frequencies);
      return ops_.prepare_heads(cut(qkv), shape, {norm, norm, 1e-5F, table});
    });
  }

  // In FP32, where no rounding hides a last bit.
  void projections() {
    const Tensor x = activations({rows_, sizes_.inputs});
    const Tensor residual = random({rows_, sizes_.outputs});
    const Linear plain{matrix({sizes_.outputs, sizes_.inputs})};
    in_other_batches("projection", [&](auto cut) {
      return ops_.project(cut(x), plain, cut(residual), at::kFloat);
    });
    const Linear fused =
        adapted_layer(matrix({2 * sizes_.outputs, sizes_.inputs}), Activation::kSwiGlu);
    in_other_batches("projection with adapters",
                     [&](auto cut) { return ops_.project(cut(x), fused, {}, at::kFloat); });
  }

  void fp32_linear() {
    const Weight router = matrix({sizes_.experts, sizes_.inputs}, Precision::kFloat32);
    const Tensor x = activations({rows_, sizes_.inputs});
    in_other_batches("FP32 linear",
                     [&](auto cut) { return ops_.linear(cut(x), router, nullptr, {}); });
  }

  void linear_by_head() {
    const Weight weight = matrix({2 * kHeadRowMultiple, sizes_.inputs});
    const Tensor x = activations({rows_, 2, sizes_.inputs});
    in_other_batches("linear by head", [&](auto cut) {
      const Tensor y = ops_.linear_by_head(cut(x).transpose(0, 1), weight, Summed::kInputs);
      return ops_.linear_by_head(y, weight, Summed::kOutputs).transpose(0, 1);
    });
  }

  void route() {
    const Tensor logits = random({rows_, sizes_.experts});
    in_other_batches("route", [&](auto cut) {
      return ops_.route(cut(logits), {sizes_.top_k, true}, {}).weights;
    });
  }

  void experts() {
    const ExpertShape shape{sizes_.experts, sizes_.inputs, sizes_.expert_width, {sizes_.top_k}};
    ExpertWeights weights{shape.activation, matrix({2 * shape.experts, shape.width, shape.hidden}),
                          matrix({shape.experts, shape.hidden, shape.width})};
    add_adapters(weights);
    const Routes routes{random_choices(), random({rows_, sizes_.top_k})};
    const Tensor x = activations({rows_, shape.hidden});
    in_other_batches("experts", [&](auto cut) {
      const Tensor rows = cut(x);
      const ExpertTiles tiles = ops_.default_tiles(shape, weights.up.format, rows.size(0));
      return ops_.experts(rows, {cut(routes.ids), cut(routes.weights)}, weights, tiles, {});
    });
  }

  void head() {
    const Tensor logits = random({2, sizes_.outputs}).mul(4);
    const SamplingFilter filter{0.7, 0.9, sizes_.outputs / 2};
    const DrawnToken drawn = ops_.draw(logits, std::vector<Draw>{{1, filter, uniform()}})[0];
    const Tensor target = ops_.upload(at::tensor({drawn.token}));
    if (ops_.score(logits.slice(0, 1).clone(), target, filter)[0][0].item<float>() != drawn.logprob)
      faults_ += "\n  a drawn token's score differs";
  }

  // The rows of a prompt and of its two samples.
  Interval prompt() const { return {0, sizes_.context_rows}; }
  Interval sample(int64_t index) const {
    const int64_t rows = sizes_.continuation_rows + 1;
    return {prompt().end() + index * rows, rows};
  }

  // The prompt is prefilled in two chunks, then the samples but for their last rows, which decode.
  void as_the_sampler_would(const std::string& name, const Tensor& x, const Tensor& trained,
                            const SamplerPass& pass) {
    const auto compare = [&](const char* phase, const std::vector<Interval>& wanted) {
      const std::vector runs = without_empty(wanted);
      if (runs.empty() || pass(rows_of(x, runs), runs).equal(rows_of(trained, runs))) return;
      faults_ += concat("\n  ", name, " in ", phase, " differs");
    };
    const Interval chunk = prompt().part(0, 3);
    compare("prefill", {chunk});
    compare("a second chunk of prefill", {{chunk.end(), prompt().end() - chunk.end()}});
    compare("prefill after a fork", {all_but_last(sample(0)), all_but_last(sample(1))});
    compare("decode", {last_of(sample(0)), last_of(sample(1))});
  }

  // Which sample a row is of, counted from 1, or 0 for the prompt.
  int64_t owner_of(int64_t row) const {
    return row < prompt().end() ? 0 : 1 + (row - prompt().end()) / sample(0).size;
  }

  AttentionLayout training_layout() const {
    AttentionLayout layout;
    layout.add_prompt(prompt().size);
    for (const int64_t index : {0, 1}) layout.add_continuation(sample(index).size);
    return layout;
  }

  // The prompt and the samples each have so many tiles of the store, the last sample's first.
  int64_t room() const { return ceil_div(sample(0).end(), kTileSlots); }

  AttentionLayout cached_layout(std::span<const Interval> runs) const {
    AttentionLayout layout;
    for (const Interval& run : runs) {
      std::vector<KeyTile> context;
      append_tiles(context, 2 * room(), std::min(run.end(), prompt().end()));
      if (const int64_t owner = owner_of(run.begin); owner > 0)
        append_tiles(context, (2 - owner) * room(), run.end() - sample(owner - 1).begin);
      layout.add_segment(run.size, context);
    }
    return layout;
  }

  void attention() {
    const AttentionShape& shape = sizes_.attention;
    const Tensor qkv = random_heads(sample(1).end());
    const Tensor store = ops_.new_kv_store(shape, 3 * room());
    const auto pass = [&](const Tensor& rows, std::span<const Interval> runs) {
      return ops_.attention(rows, shape, cached_layout(runs), store, {});
    };
    as_the_sampler_would("attention", qkv, ops_.attention(qkv, shape, training_layout(), {}, {}),
                         pass);
  }

  // Three rows, which are padded to four, and whose keys only the step itself stores.
  void decode_step() {
    const AttentionShape& shape = sizes_.attention;
    const auto buffers =
        ops_.new_decode_buffers({4, sample(0).end(), 1, 0, shape, false, shape.window});
    if (!buffers || !buffers->supports(shape)) return;
    const Weight norm = held({shape.head_dim});
    const Tensor frequencies = random({shape.head_dim / 2});
    const auto steps_at = [&](const Tensor& positions) {
      if (shape.values_are_keys) return HeadSteps{};  // Steps would change only the keys.
      return HeadSteps{norm, norm, 1e-5F, ops_.rope_table(positions, frequencies)};
    };
    const AttentionLayout whole = training_layout();
    const Tensor qkv = random_heads(sample(1).end());
    const Tensor heads =
        ops_.prepare_heads(qkv, shape, steps_at(ops_.upload(at::tensor(whole.positions()))));
    const Tensor store = ops_.new_kv_store(shape, 3 * room());
    const std::vector earlier =
        without_empty({prompt(), all_but_last(sample(0)), all_but_last(sample(1))});
    ops_.attention(rows_of(heads, earlier), shape, cached_layout(earlier), store, {});

    const std::vector rows{last_of(prompt()), last_of(sample(0)), last_of(sample(1))};
    TORCH_CHECK(buffers->stage({std::vector<int64_t>(3), cached_layout(rows), {}, {}, 4, 0}));
    const Tensor padded = at::constant_pad_nd(rows_of(qkv, rows), {0, 0, 0, 1});
    const Tensor decoded = buffers->attention(padded, shape, steps_at(buffers->positions()), store);
    if (!decoded.slice(0, 0, 3).equal(rows_of(ops_.attention(heads, shape, whole, {}, {}), rows)))
      faults_ += "\n  attention in a decode step differs";
  }

  // Slot 0 is the prompt's, and each sample has one of the next.
  void recurrence(const std::string& name, int64_t width, int64_t slot_values,
                  const std::function<Tensor(const Tensor& x, const RecurrentLayout& layout,
                                             const Tensor& store)>& op) {
    const RecurrentLayout whole{
        {0, prompt().size, kNoState, kNoState, {sample(0).size, sample(1).size}}};
    const Tensor x = activations({sample(1).end(), width}, 2);
    const Tensor store = random({3, slot_values});
    const auto pass = [&](const Tensor& rows, std::span<const Interval> runs) {
      RecurrentLayout layout;
      for (int64_t row = 0; const Interval& run : runs) {
        const int64_t slot = owner_of(run.begin);
        const int64_t from = run.begin == 0 ? kNoState : owner_of(run.begin - 1) == slot ? slot : 0;
        layout.push_back({std::exchange(row, row + run.size), run.size, from, slot});
      }
      return op(rows, layout, store);
    };
    as_the_sampler_would(name, x, op(x, whole, {}), pass);
  }

  void mamba() {
    const MambaShape& shape = sizes_.mamba;
    const MambaWeights weights = mamba_weights();
    recurrence("mamba", shape.width(), shape.slot_values(),
               [&](const Tensor& x, const RecurrentLayout& layout, const Tensor& store) {
                 return ops_.mamba(x, shape, weights, layout, store);
               });
  }

  void delta_rule() {
    const DeltaShape& shape = sizes_.delta;
    const DeltaWeights weights = delta_weights();
    const int64_t channels = shape.channels();
    recurrence("the delta rule", channels + 2 * shape.heads, shape.slot_values(),
               [&](const Tensor& x, const RecurrentLayout& layout, const Tensor& store) {
                 return ops_.delta_rule(x.slice(1, 0, channels).contiguous(),
                                        x.slice(1, channels).contiguous(), shape, weights, layout,
                                        store);
               });
  }

  std::string faults_;
};

}  // namespace

std::string compare_batches(const Backend& backend, CheckedOp op, const CheckSizes& sizes) {
  return ParityTrial(backend, sizes).run(op);
}

}  // namespace samestep
