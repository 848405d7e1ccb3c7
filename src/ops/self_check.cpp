#include "ops/self_check.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>

#include <array>
#include <limits>
#include <map>

#include "core/error.h"
#include "ops/autograd.h"
#include "ops/check_inputs.h"

namespace samestep {
namespace {

constexpr double kTolerance = 2e-5;  // Of a result's largest magnitude.
// In BF16, experts and adapters round what they have themselves computed, and so may attention's
// backward pass. A last-bit difference before that rounding can become a whole BF16 step after it.
constexpr double kToleranceAfterRounding = 0x1p-7;
constexpr float kEps = 1e-5F;

using Results = std::map<std::string, Tensor>;

// Feeds one backend a fixed series of inputs, and keeps all that comes out.
class Trial : CheckInputs {
 public:
  Trial(const Backend& backend, const CheckSizes& sizes, at::ScalarType grid)
      : CheckInputs(backend, sizes, grid) {}

  Results run(std::span<const CheckedOp> ops) && {
    const c10::InferenceMode off(false);  // Which also turns gradients on.
    for (const CheckedOp op : ops) exercise(op);
    for (auto& [name, result] : results_) result = result.cpu();
    return std::move(results_);
  }

 private:
  void exercise(CheckedOp op) {
    // In the order of CheckedOp.
    static constexpr std::array kExercises{&Trial::embed,
                                           &Trial::linear,
                                           &Trial::rms_norm,
                                           &Trial::head_norm_and_rope,
                                           &Trial::activate,
                                           &Trial::attention,
                                           &Trial::routes,
                                           &Trial::all_experts,
                                           &Trial::sum_rows,
                                           &Trial::mamba,
                                           &Trial::delta_rule,
                                           &Trial::gates,
                                           &Trial::eight_bit_linear,
                                           &Trial::heads,
                                           &Trial::optimizer,
                                           &Trial::fused_projections,
                                           &Trial::cached_attention,
                                           &Trial::geglu,
                                           &Trial::fp32_linear,
                                           &Trial::fused_head,
                                           &Trial::bf16_experts,
                                           &Trial::eight_bit_experts,
                                           &Trial::cached_mamba,
                                           &Trial::released_store};
    if (op != CheckedOp::kDecodeStep) (this->*kExercises.at(static_cast<size_t>(op)))();
  }

  Tensor random_ids() { return (random({rows_}).abs() * (sizes_.outputs - 1)).to(at::kLong); }

  Tensor input(int64_t width) {
    return inputs_.emplace_back(random({rows_, width}).requires_grad_());
  }

  // Values that the precision holds, for what a backend may round on its way back.
  Tensor representable(at::IntArrayRef shape) {
    return random(shape).to(stored_type(format_of(ops_.precision()))).to(at::kFloat);
  }

  Tensor activation_input(int64_t width, double size = 1) {
    return inputs_.emplace_back(activations({rows_, width}, size).requires_grad_());
  }

  Weight projection() { return matrix({sizes_.outputs, sizes_.inputs}); }

  // Keeps an output, and the gradients of all that was made for it.
  void differentiate(const std::string& op, const Tensor& output) {
    backpropagate(output, representable(output.sizes()).to(output.scalar_type()));
    results_[op] = output.detach();
    int64_t index = 0;
    for (const Tensor& x : std::exchange(inputs_, {}))
      results_[concat(op, " gradient ", index++)] = x.grad();
    for (const Tensor& total : std::exchange(gradients_, {}))
      results_[concat(op, " gradient ", index++)] = total;
  }

  void embed() {
    const Weight table = projection();
    results_["unpack"] = ops_.unpack(table);
    differentiate("embed", ops_.embed(random_ids(), table));
  }

  void linear() {
    const Weight weight = projection();
    const Weight bias = held({sizes_.outputs});
    const Tensor residual = input(sizes_.outputs);
    differentiate("linear", ops_.linear(input(sizes_.inputs), weight, &bias, residual));
  }

  void project(const std::string& name, int64_t outputs, std::optional<Activation> activation) {
    const Linear layer = adapted_layer(matrix({outputs, sizes_.inputs}), activation);
    const Tensor residual = activation ? Tensor() : input(outputs);
    differentiate(name, ops_.project(activation_input(sizes_.inputs, 0.5), layer, residual,
                                     activation ? ops_.activation_type() : at::kFloat));
  }

  void geglu() { project("projection with GeGLU", 2 * sizes_.outputs, Activation::kGeGlu); }

  void fused_projections() {
    project("projection", sizes_.outputs, {});
    project("projection with SwiGLU", 2 * sizes_.outputs, Activation::kSwiGlu);
    project("projection with squared ReLU", sizes_.outputs, Activation::kSquaredRelu);
  }

  void fp32_linear() {
    const Weight router = matrix({sizes_.experts, sizes_.inputs}, Precision::kFloat32);
    differentiate("FP32 linear", ops_.linear(activation_input(sizes_.inputs), router, nullptr, {}));
  }

  void rms_norm() {
    const Weight gain = held({sizes_.inputs});
    const auto [normalised, residual] = ops_.branch(input(sizes_.inputs), gain, kEps);
    results_["rms_norm"] = normalised.detach();
    // Its value is the residual's, and its gradient reaches both.
    differentiate("branch", residual + (normalised - normalised.detach()));
    const Weight gains = held({3 * sizes_.inputs});
    differentiate("grouped rms_norm", ops_.rms_norm(input(3 * sizes_.inputs), gains, 3, kEps));
  }

  void head_norm_and_rope() {
    const AttentionShape& shape = sizes_.attention;
    const Tensor positions = (random({rows_}).abs() * 1e5).to(at::kLong);
    const Tensor table = ops_.rope_table(positions, random({shape.head_dim / 2}));
    results_["rope_table"] = table;
    const auto prepare = [&](const std::string& name, bool has_norm, const Tensor& rope_table) {
      const auto norm = [&] { return has_norm ? held({shape.head_dim}) : Weight{}; };
      const HeadSteps steps{norm(), norm(), kEps, rope_table};
      differentiate(name, ops_.prepare_heads(activation_input(shape.width()), shape, steps));
    };
    prepare("head_norm", true, {});
    prepare("rope", false, table);
    prepare("head_norm and rope", true, table);
    prepare("partial rope", true,
            ops_.rope_table(positions, random({ceil_div(shape.head_dim, 8)})));
  }

  void activate() {
    const auto leaf = [&](int64_t width) {
      return inputs_.emplace_back(representable({rows_, width}).requires_grad_());
    };
    differentiate("swiglu", ops_.activate(leaf(2 * sizes_.outputs) * 8, Activation::kSwiGlu));
    differentiate("squared_relu", ops_.activate(leaf(sizes_.outputs), Activation::kSquaredRelu));
  }

  void attention() {
    AttentionLayout layout;
    layout.add_prompt(sizes_.prompt_rows);
    layout.add_continuation(sizes_.continuation_rows);
    layout.add_continuation(sizes_.continuation_rows);
    const Tensor qkv = activation_input(sizes_.attention.width(), 2);
    differentiate("attention", ops_.attention(qkv, sizes_.attention, layout, {}));
  }

  // A prompt comes in two chunks and is then shared. The batches prefill, do both, and decode.
  void cached_attention() {
    const c10::NoGradGuard no_gradients;
    const int64_t first_chunk = ceil_div(sizes_.prompt_rows, 2);
    const int64_t longer = sizes_.continuation_rows + 2;
    const int64_t room = ceil_div(sizes_.prompt_rows + longer + 1, kTileSlots);
    const Tensor store = ops_.new_kv_store(sizes_.attention, 3 * room);
    AttentionLayout layout;
    const auto add = [&](int64_t rows, int64_t prompt, int64_t first_tile = 0, int64_t own = 0) {
      std::vector<KeyTile> context;
      append_tiles(context, room, prompt);
      append_tiles(context, first_tile, own);
      if (rows > 0) layout.add_segment(rows, context);
    };
    const auto attend = [&](const std::string& name) {
      const Tensor qkv = activations({std::ssize(layout.slots), sizes_.attention.width()}, 2);
      results_[name] = ops_.attention(qkv, sizes_.attention, std::exchange(layout, {}), store);
    };
    add(first_chunk, first_chunk);
    attend("prefill");
    add(sizes_.prompt_rows - first_chunk, sizes_.prompt_rows);
    add(1, sizes_.prompt_rows, 0, 1);
    add(longer, sizes_.prompt_rows, 2 * room, longer);
    attend("prefill beside decode");
    add(1, sizes_.prompt_rows, 2 * room, longer + 1);
    add(1, sizes_.prompt_rows, 0, 2);
    attend("decode");
  }

  void routes() {
    for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid}) route(scoring);
  }

  void route(Scoring scoring) {
    RouterHints hints;
    if (scoring == Scoring::kSigmoid) hints.bias = random({sizes_.experts}).round() * 0.3;
    for (const bool renormalise : {false, true}) {
      const std::string name = concat(hints.bias.defined() ? "sigmoid" : "softmax", " route",
                                      renormalise ? ", renormalised" : "");
      // Few distinct logits, so that there are ties.
      const Tensor logits =
          inputs_.emplace_back((random({rows_, sizes_.experts}) * 3).round().requires_grad_());
      const Routes routes = ops_.route(logits, {sizes_.top_k, renormalise, scoring, 2.5F}, hints);
      results_[name + " ids"] = routes.ids.to(at::kFloat);
      // With one choice renormalised, the weights alone would have only rounding for a gradient.
      differentiate(name, routes.weights + logits.narrow(1, 0, sizes_.top_k));
      hints.replayed = routes.ids.masked_fill(random({rows_, 1}) < 0, -1);
    }
  }

  // As on the second of two ranks, where tokens have any number of choices, or none.
  Tensor on_second_rank(const Tensor& choices) {
    const Tensor absent = random(choices.sizes()).gt(0.5).cumsum(1) > 0;
    return (choices + sizes_.experts).masked_fill(absent, -1);
  }

  void all_experts() {
    experts(Activation::kSwiGlu, "experts with SwiGLU");
    experts(Activation::kSquaredRelu, "experts with squared ReLU");
    held_experts("experts of one rank", on_second_rank(random_choices()));
    held_experts("experts among another rank's", random_choices().add(sizes_.experts / 2));
    adapted_experts();
  }

  void experts(Activation activation, const std::string& name) {
    const Routes routes{random_choices(), input(sizes_.top_k)};
    const ExpertWeights weights{activation,
                                matrix({first_projections(activation) * sizes_.experts,
                                        sizes_.expert_width, sizes_.inputs}),
                                matrix({sizes_.experts, sizes_.inputs, sizes_.expert_width})};
    results_["unpack a stack"] = ops_.unpack(weights.down);
    const Tensor residual = input(sizes_.inputs);
    differentiate(
        name, ops_.experts(activation_input(sizes_.inputs, 0.5), routes, weights, {}, residual));
  }

  void held_experts(const std::string& name, const Tensor& ids) {
    const Routes routes{ids, input(sizes_.top_k)};
    const ExpertWeights weights{
        Activation::kSquaredRelu, matrix({sizes_.experts, sizes_.expert_width, sizes_.inputs}),
        matrix({sizes_.experts, sizes_.inputs, sizes_.expert_width}), sizes_.experts, 2};
    differentiate(name, ops_.experts(input(sizes_.inputs) * 0.5, routes, weights, {}, {}));
  }

  void adapted_experts() {
    const int64_t count = sizes_.experts;
    const Routes routes{random_choices(), input(sizes_.top_k)};
    ExpertWeights weights{Activation::kSwiGlu,
                          matrix({2 * count, sizes_.expert_width, sizes_.inputs}),
                          matrix({count, sizes_.inputs, sizes_.expert_width})};
    add_adapters(weights);
    differentiate("experts with adapters",
                  ops_.experts(activation_input(sizes_.inputs, 0.5), routes, weights, {}, {}));
  }

  void sum_rows() {
    const Tensor rows = random_choices();
    const RowTerms terms{rows, on_second_rank(rows), random(rows.sizes())};
    const Tensor sums = results_["sum_rows"] = random({rows_, sizes_.inputs});
    ops_.sum_rows(random({sizes_.experts, sizes_.inputs}), terms, 2 * sizes_.experts, sums);
  }

  void bf16_experts() { frozen_experts(WeightFormat::kBfloat16); }

  void eight_bit_experts() {
    frozen_experts(WeightFormat::kBlockFp8);
    frozen_experts(WeightFormat::kMxFp8);
  }

  Weight frozen(at::IntArrayRef shape, WeightFormat format) {
    Weight made;
    // Matrices of several sizes, so that their scales differ.
    const Tensor values = random_on_host(shape);
    ops_.pack_as(ops_.upload(values * (random_on_host({shape[0], 1, 1}) + 2) / 16), format, made);
    return made;
  }

  void frozen_experts(WeightFormat format) {
    const c10::NoGradGuard no_gradients;
    for (const Activation activation : {Activation::kSwiGlu, Activation::kSquaredRelu}) {
      const bool gated = activation == Activation::kSwiGlu;
      const ExpertShape shape{
          sizes_.experts, sizes_.inputs, sizes_.expert_width, {sizes_.top_k}, activation};
      ExpertWeights weights{
          activation,
          frozen({first_projections(activation) * shape.experts, shape.width, shape.hidden},
                 format),
          frozen({shape.experts, shape.hidden, shape.width}, format), gated ? 0 : shape.experts,
          gated ? 1 : 2};
      const Tensor choices = random_choices();
      const Routes routes{gated ? choices : on_second_rank(choices), random(choices.sizes())};
      const Tensor x = activations({rows_, shape.hidden});
      const auto run = [&](const ExpertTiles& tiles) {
        return ops_.experts(x, routes, weights, tiles, gated ? x.to(at::kFloat) : Tensor());
      };
      Tensor y = run(ops_.default_tiles(shape, format, rows_));
      for (const ExpertTiles& tiles :
           sizes_.every_tile ? ops_.tile_candidates(shape, format) : std::vector<ExpertTiles>()) {
        // No choice of tiles may change a bit.
        y.masked_fill_(run(tiles) != y, std::numeric_limits<float>::quiet_NaN());
      }
      results_[concat(name_of(format), gated ? " experts" : " experts of one rank")] = y;
      if (!gated) continue;
      add_adapters(weights);
      results_[concat(name_of(format), " experts with adapters")] =
          run(ops_.default_tiles(shape, format, rows_));
    }
  }

  // Decoding beside prefill, which starts afresh or goes on from a slot.
  void cached_mamba() {
    const c10::NoGradGuard no_gradients;
    const MambaShape& shape = sizes_.mamba;
    const MambaWeights weights = mamba_weights();
    // A slow decay, so that a slot still matters after many rows.
    weights.a_log.values.sub_(4);
    const Tensor store = results_["mamba slots"] = random({6, shape.slot_values()});
    const int64_t prompt = sizes_.prompt_rows;
    const RecurrentLayout layout{{0, 1, 0, 0},
                                 {1, prompt, 1, 2},
                                 {1 + prompt, 1, kNoState, 3},
                                 {2 + prompt, 2, kNoState, 4},
                                 {4 + prompt, 3, 1, kNoState}};
    results_["mamba prefill"] =
        ops_.mamba(activations({7 + prompt, shape.width()}), shape, weights, layout, store);
  }

  void mamba() {
    const MambaShape& shape = sizes_.mamba;
    const MambaWeights weights = mamba_weights();
    const int64_t branch = sizes_.continuation_rows;
    const RecurrentLayout forked{{0, sizes_.prompt_rows, kNoState, kNoState, {branch, branch}}};
    differentiate("mamba",
                  ops_.mamba(activation_input(shape.width(), 2), shape, weights, forked, {}));

    const c10::NoGradGuard no_gradients;
    const Tensor store = random({3, shape.slot_values()});
    const RecurrentLayout cached{{0, 1, 0, 0}, {1, 2, 1, 2}};
    results_["mamba decode"] =
        ops_.mamba(activations({3, shape.width()}), shape, weights, cached, store);
    results_["mamba state"] = store;
  }

  // Each backend lays out a slot in its own way, so only what is read from one is compared.
  void delta_rule() {
    const DeltaShape& shape = sizes_.delta;
    const DeltaWeights weights = delta_weights();
    const int64_t branch = sizes_.continuation_rows;
    const RecurrentLayout forked{{0, sizes_.prompt_rows, kNoState, kNoState, {branch, 0, branch}}};
    const Tensor qkv = activation_input(shape.channels(), 2);
    const Tensor logits = activation_input(2 * shape.heads, 2);
    differentiate("delta rule", ops_.delta_rule(qkv, logits, shape, weights, forked, {}));

    const c10::NoGradGuard no_gradients;
    const Tensor store = random({3, shape.slot_values()});
    const auto run = [&](const RecurrentLayout& layout) {
      const Tensor rows = activations({4, shape.channels()});
      return ops_.delta_rule(rows, activations({4, 2 * shape.heads}), shape, weights, layout,
                             store);
    };
    results_["delta rule prefill"] = run({{0, 3, kNoState, 0}, {3, 1, kNoState, 1}});
    results_["delta rule after a fork"] = run({{0, 2, 0, 2}, {2, 1, 0, kNoState}, {3, 1, 1, 1}});
    results_["delta rule decode"] = run({{0, 1, 2, 2}, {1, 3, 1, 1}});
  }

  void gates() {
    for (const Gate kind : {Gate::kSigmoid, Gate::kSilu}) {
      for (const int64_t width : {int64_t{1}, sizes_.outputs}) {
        const Tensor x = activation_input(sizes_.outputs);
        differentiate(concat(kind == Gate::kSilu ? "SiLU" : "sigmoid", " gate of width ", width),
                      ops_.gate(x, activation_input(width, 8), kind));
      }
    }
  }

  void released_store() {
    const Tensor store = ops_.new_store({rows_, sizes_.inputs}, at::kFloat).zero_();
    ops_.release_store(store);
    ops_.reclaim_store(store);
    results_["a store"] = store.copy_(random(store.sizes())).clone();
  }

  void eight_bit_linear() {
    quantised(WeightFormat::kBlockFp8, "block FP8");
    quantised(WeightFormat::kMxFp8, "MXFP8");
  }

  void quantised(WeightFormat format, const std::string& name) {
    const c10::NoGradGuard no_gradients;
    Weight weight;
    // Of several sizes, so that no two scales are alike.
    const Tensor sizes = ops_.upload((random_on_host({sizes_.inputs}).cumsum(0) * 0.2).exp());
    ops_.pack_as(random({sizes_.outputs, sizes_.inputs}) * sizes, format, weight);
    results_[name + " weights"] = ops_.unpack(weight);
    results_[name + " embed"] = ops_.embed(random_ids(), weight);
    for (const int64_t rows : {int64_t{1}, rows_}) {
      results_[concat(name, " linear of ", rows, " rows")] =
          ops_.linear(as_activations(random({rows, sizes_.inputs}) / sizes), weight, nullptr, {});
    }
  }

  // A draw within rounding of the border between two ids could rightly fall either way, so one that
  // has a border just above it is moved well past.
  std::vector<Draw> clear_draws(const Tensor& logits, const SamplingFilter& filter) {
    constexpr double kMargin = 1e-5;
    std::vector<Draw> probes;
    for (int64_t row = 0; row < rows_; row += ceil_div(rows_, 32)) {
      const double point = uniform() * (1 - 4 * kMargin);
      probes.insert(probes.end(), {{row, filter, point}, {row, filter, point + 2 * kMargin}});
    }
    const auto ends = Backend(ops_.precision()).draw(logits.cpu(), probes);
    std::vector<Draw> draws;
    for (size_t i = 0; i < probes.size(); i += 2) {
      draws.push_back(probes[i]);
      draws.back().uniform += ends[i].token == ends[i + 1].token ? kMargin : 3 * kMargin;
    }
    return draws;
  }

  void heads() {
    head({0.7, 1, 0}, "head");
    head({1.3, 0.8, sizes_.outputs / 2}, "filtered head");
  }

  void head(const SamplingFilter& filter, const std::string& name) {
    // On a grid, so that there are ties, which a filter must keep.
    const Tensor logits = (random({rows_, sizes_.outputs}) * 512).round() / 128;
    std::vector<Draw> draws = clear_draws(logits, filter);
    draws[0].filter.temperature = 0;
    std::vector<float> drawn;
    for (const auto& [token, logprob] : ops_.draw(logits, draws)) {
      drawn.insert(drawn.end(),
                   {static_cast<float>(token) / static_cast<float>(sizes_.outputs), logprob});
    }
    results_[name + " samples"] = at::tensor(drawn);
    const Tensor targets = random_ids();
    results_[name] = ops_.score(logits, targets, filter);
    ops_.differentiate_score(logits, targets, filter, random({rows_, 2}));
    results_[name + " gradient"] = logits;
  }

  void fused_head() {
    const Weight head = projection();
    const Tensor x = activations({rows_, sizes_.inputs}, 0.25);
    const Tensor targets = random_ids();
    results_["head's input gradient"] =
        ops_.differentiate_head(x, head, targets, {0.7}, random({rows_, 2}));
    results_["head's gradient"] = head.gradient;
  }

  void optimizer() {
    const std::vector<int64_t> shape{sizes_.outputs, sizes_.inputs};
    const AdamWState state{random(shape), random(shape), random(shape).abs()};
    const Tensor gradient = random(shape);
    results_["sum_of_squares"] = at::tensor(ops_.sum_of_squares(gradient));
    ops_.adamw({0.1, 0.9, 0.99, 1e-3, 0.2, 0.5, 3}, state, gradient);
    results_["adamw master"] = state.master;
    results_["adamw mean"] = state.mean;
    results_["adamw mean square"] = state.mean_square;
    results_["adamw gradient"] = gradient;

    Weight weight;
    const AdamWState halves = AdamWState::on(ops_.device(), gradient.numel(), &weight);
    halves.split(ops_, random(shape));
    ops_.adamw({0.1, 0.9, 0.99, 1e-3, 0.2, 0.5, 3}, halves, random(shape).view(-1));
    results_["adamw split master"] = halves.whole_master(ops_);
  }

  std::vector<Tensor> inputs_;
  Results results_;
};

bool agree(const Tensor& actual, const Tensor& expected, double tolerance) {
  const auto magnitude = expected.masked_fill(expected.isinf(), 0).abs().max().item<double>();
  const double rounding = actual.scalar_type() == at::kBFloat16 ? 0x1p-8 : 0;
  return actual.sizes() == expected.sizes() &&
         actual.to(expected.scalar_type()).allclose(expected, rounding, tolerance * magnitude);
}

std::string compare(const Backend& backend, std::span<const CheckedOp> ops, const CheckSizes& sizes,
                    const std::function<double(const std::string& name)>& tolerance_of) {
  const Results actual = Trial(backend, sizes, backend.activation_type()).run(ops);
  const Backend portable(backend.precision());
  std::string faults;
  for (const auto& [name, expected] : Trial(portable, sizes, backend.activation_type()).run(ops)) {
    if (!agree(actual.at(name), expected, tolerance_of(name))) {
      faults += concat("\n  ", name, " differs");
    }
  }
  return faults;
}

}  // namespace

std::string compare_with_portable(const Backend& backend, const CheckSizes& sizes) {
  std::vector<CheckedOp> ops;
  for (int op = 0; op <= static_cast<int>(CheckedOp::kGeGlu); ++op) {
    ops.push_back(static_cast<CheckedOp>(op));
  }
  return compare(backend, ops, sizes, [&](const std::string& name) {
    const bool has_two_products = name.starts_with("experts") || name.starts_with("projection");
    const bool rounds_twice =
        (has_two_products && backend.precision() == Precision::kBfloat16) ||
        (name.starts_with("attention gradient") && backend.rounds_attention_gradients());
    return rounds_twice ? kToleranceAfterRounding : kTolerance;
  });
}

std::string compare_with_portable(const Backend& backend, CheckedOp op, const CheckSizes& sizes,
                                  double tolerance) {
  return compare(backend, {&op, 1}, sizes, [=](const std::string& /*name*/) { return tolerance; });
}

}  // namespace samestep
