// Prints the launches, host waits and bytes moved of a decode step and of a training pass.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <iostream>
#include <numeric>
#include <valarray>

#include "core/error.h"
#include "core/files.h"
#include "cpp/temp_folder.h"
#include "cuda/stand_ins.h"
#include "device/host_device.h"
#include "model/files/model_folder.h"
#include "model/forward.h"
#include "model/vocabulary.h"
#include "operators.h"
#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "probe.h"
#include "rollout/sampler.h"
#include "sectors.h"
#include "train/packing.h"

namespace samestep::traffic {
namespace {

using host_device::kDevice;

constexpr int kVocabulary = 1024;
constexpr int kPromptTokens = 256;
constexpr int kSamples = 8;
constexpr int kSampleTokens = 32;  // In training.
constexpr int kTrainingRows = kPromptTokens + kSamples * (kSampleTokens - 1);
constexpr int kEarlierSteps = 2;       // The prefill, and a decode step that may capture a graph.
constexpr int kCacheTokens = 67 * 64;  // So that no other allocation has the size of a cache.

struct Case {
  const char* name;
  const char* config;
};

constexpr std::array kCases{
    Case{"Qwen3-0.6B", R"("model_type": "qwen3", "hidden_size": 1024, "head_dim": 128,
  "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 3072)"},
    Case{"Qwen3-30B-A3B", R"("model_type": "qwen3_moe", "hidden_size": 2048, "head_dim": 128,
  "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128,
  "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true)"}};

enum Column : uint8_t { kKernels, kOperators, kWaits, kWeights, kGradients, kCaches, kOthers };
using Figures = std::valarray<int64_t>;  // By Column.

Figures totals() {
  const host_device::Counts counts = host_device::counts();
  return {emulator::counters().launches, counts.launches + stand_in_launches(),
          counts.synchronisations,       sectors.moved(kWeight) + sectors.moved(kRouter),
          sectors.moved(kGradient),      sectors.moved(kCache),
          sectors.moved(kOther)};
}

Figures figures_of(const std::function<void()>& work) {
  const Figures before = totals();
  work();
  return totals() - before;
}

void check_hooks() {
  const Tensor rows = at::zeros({kProbeRows, kProbeColumns}, kDevice);
  const int64_t bytes = figures_of([&] { launch_probe(rows.data_ptr<float>()); })[kOthers];
  TORCH_CHECK(bytes == kProbeBytes, "The hooks saw ", bytes, " of a kernel's ", kProbeBytes,
              " bytes, so this compiler's instrumentation cannot be trusted.");
}

// With zero matrices, skipping their products changes no value. Every layer then has the same
// input and router, and so the same routes, however products are divided between kernels and ATen.
void generate_weight(Model& model, ParameterId id) {
  const Parameter& parameter = model.architecture().table.parameters[id];
  const bool is_router = parameter.role == Role::kRouter;
  Tensor values = at::full(parameter.shape(), parameter.is_vector() ? 1.0 : 0.0, kDevice);
  if (is_router || id == model.architecture().embedding) {
    const at::Generator generator = at::detail::createCPUGenerator(is_router ? 1 : 2);
    values.copy_(at::randn(parameter.shape(), generator).mul(0.02));
  }
  model.set(id, values);
  sectors.label(model.weight(id).values.storage().data(), is_router ? kRouter : kWeight);
}

Model model_of(const Case& test, int64_t layers) {
  const TempFolder folder;
  write_file(folder / "config.json",
             concat("{", test.config, R"(, "tie_word_embeddings": false, "vocab_size": )",
                    kVocabulary, R"(, "num_hidden_layers": )", layers, "}"));
  Model model(ModelFolder(folder.path()).architecture(),
              cuda::make_backend(cuda::emulated_platform(), cuda::EnabledPaths::all()));
  for (ParameterId id = 0; id < model.architecture().table.parameters.size(); ++id)
    generate_weight(model, id);
  return model;
}

Tokens run_of_tokens(Token first, int64_t count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// A sampler keeps its cache to itself, so the allocations are found by their size.
void label_caches(const Model& model, int64_t layers) {
  const int64_t size = model.new_cache({kCacheTokens / kTileSlots}).at(0).storage().nbytes();
  int64_t found = 0;
  for (const auto& [allocation, bytes] : sectors.allocations()) {
    if (bytes != size) continue;
    sectors.label(allocation, kCache);
    ++found;
  }
  TORCH_CHECK(found == layers, "Found ", found, " caches for ", layers, " layers.");
}

Figures decode_step(const Model& model, int64_t layers) {
  Sampler sampler(model, {.cache_tokens = kCacheTokens});
  // A prompt of one repeated token reaches few experts, which makes its prefill cheap.
  const Tokens prompt(kPromptTokens, 0);
  sampler.submit({0, prompt, sample_keys(RandomKey(1), kSamples), kSampleTokens, {}, {}});
  for (int step = 0; step < kEarlierSteps; ++step) sampler.step();
  label_caches(model, layers);
  return figures_of([&] { sampler.step(); });
}

// A micro-batch as the trainer runs it, but for the loss, which is the host's work.
Figures training_pass(Model& model) {
  for (ParameterId id = 0; id < model.architecture().table.parameters.size(); ++id) {
    Weight& weight = model.weight(id);
    weight.gradient = at::zeros(weight.shape, kDevice);
    sectors.label(weight.gradient.storage().data(), kGradient);
  }
  Group group{.prompt = run_of_tokens(0, kPromptTokens), .samples = std::vector<Sample>(kSamples)};
  for (int i = 0; i < kSamples; ++i) {
    group.samples[i].tokens = run_of_tokens(kPromptTokens + i * kSampleTokens, kSampleTokens);
    group.samples[i].turns = {{0, kSampleTokens}};
  }
  const ScoringBatch scored = lay_out(all_samples({&group, 1}));
  TORCH_CHECK(scored.batch.rows() == kTrainingRows);
  return figures_of([&] {
    const Batch batch = upload_batch(model, scored.batch);
    const Tensor hidden = forward(model, batch, {});
    const Tensor targets = model.backend().upload(at::tensor(scored.targets));
    const Tensor logprobs = score_targets(model, hidden, targets, {});
    const Tensor on_host = logprobs.detach().t().cpu();
    TORCH_CHECK(on_host.isfinite().all().item<bool>(), "The logprobs are not finite.");
    backpropagate(logprobs, model.backend().upload(at::ones(logprobs.sizes())));
  });
}

void print_row(const std::string& title, const Figures& figures, int64_t tokens) {
  std::cout << "| " << title << " | " << figures[kKernels] + figures[kOperators] << " ("
            << figures[kKernels] << ") | " << figures[kWaits];
  int64_t bytes = 0;
  for (const Column column : {kWeights, kGradients, kCaches, kOthers}) {
    std::cout << " | " << figures[column];
    bytes += figures[column];
  }
  std::cout << " | " << figures[kOthers] / tokens << " | " << bytes / tokens << " |\n"
            << std::flush;
}

void print_rows(const std::string& title, const std::vector<Figures>& by_layers, int64_t tokens) {
  const Figures layer = by_layers[1] - by_layers[0];
  print_row(title + ", a layer", layer, tokens);
  print_row(title + ", the rest", by_layers[0] - layer, tokens);
}

void measure(const Case& test) {
  std::vector<Figures> decoding;
  std::vector<Figures> training;
  for (const int64_t layers : {1, 2}) {
    Model model = model_of(test, layers);
    decoding.push_back(decode_step(model, layers));
    training.push_back(training_pass(model));
  }
  print_rows(concat(test.name, " decode"), decoding, kSamples);
  print_rows(concat(test.name, " training"), training, kTrainingRows);
}

void print_heading() {
  for (const Case& test : kCases) std::cout << "- " << test.name << ": " << test.config << "\n";
  std::cout << "- The vocabulary has " << kVocabulary << " tokens, and the head is not tied.\n"
            << "- Decode: step " << kEarlierSteps + 1 << " of " << kSamples
            << " samples that share a prompt of " << kPromptTokens << " tokens.\n"
            << "- Training: forward and backward of as long a prompt with " << kSamples
            << " samples of " << kSampleTokens << " tokens, which is " << kTrainingRows
            << " tokens of input.\n"
            << "- A layer is a model of two layers less a model of one. Sizes are bytes moved.\n\n"
            << "| Pass | Launches (ours) | Waits | Weights | Their gradients | KV cache | Other "
            << "| Other per token | All per token |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|\n";
}

}  // namespace
}  // namespace samestep::traffic

int main() {
  using namespace samestep::traffic;
  samestep::host_device::set_memory_bytes(int64_t{80} << 30);
  observe_device();
  check_hooks();
  print_heading();
  for (const Case& test : kCases) measure(test);
  samestep::host_device::set_observer(nullptr);  // Static tensors may outlive `sectors`.
}
