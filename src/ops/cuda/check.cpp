#include "ops/cuda/check.h"

#include <ATen/Context.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <mutex>

#include "core/error.h"
#include "ops/checks/parity_check.h"
#include "ops/cuda/hopper_checks.h"

namespace samestep::cuda {
namespace {

constexpr int64_t kLeastCapability = 80;

// Of a result's largest magnitude, before it is rounded to its type.
constexpr double kInFp32 = 1e-4;
// Tensor cores take in BF16 what the portable ops leave in FP32: weights of values, and gradients.
constexpr double kInBf16 = 0x1p-6;
// Between the experts' products, a last-bit difference can become a whole E4M3 step.
constexpr double kInEightBits = 0x1p-5;

// What is left without a path, from best to worst. Portable ops round differently in each batch,
// and some add gradients with atomics.
enum class Fallback : uint8_t { kExact, kUnrepeatable, kInexact };

struct Check {
  Path path;
  const char* name;
  Fallback fallback;
  std::vector<std::pair<CheckedOp, double>> ops = {};  // Each with its tolerance.
  std::string (*also)(const Platform& platform, const CheckSizes& sizes) = nullptr;
};

using enum CheckedOp;
using enum Fallback;

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it only allocates a few bytes.
const std::vector<Check> kChecks{
    {Path::kEmbedding, "embedding", kUnrepeatable, {{kEmbed, kInFp32}, {kEightBitLinear, kInFp32}}},
    {Path::kRmsNorm, "RMS norm", kInexact, {{kRmsNorm, kInFp32}}},
    {Path::kHeadNormRope, "head norm and RoPE", kInexact, {{kHeadNormAndRope, kInFp32}}},
    {Path::kGate, "gates and soft caps", kInexact, {{kGate, kInFp32}, {kGeluGateAndCap, kInFp32}}},
    {Path::kProducts,
     "products",
     kInexact,
     {{kLinear, kInBf16}, {kProjection, kInBf16}, {kGeGlu, kInBf16}}},
    {Path::kFp32Products, "FP32 products", kInexact, {{kFp32Linear, kInFp32}}},
    {Path::kRouting, "routing", kInexact, {{kRoute, kInFp32}, {kGroupedRoute, kInFp32}}},
    {Path::kSumRows, "sum of experts' rows", kInexact, {{kSumRows, kInFp32}}},
    {Path::kExperts, "experts", kInexact, {{kFrozenExperts, kInBf16}}},
    {Path::kExpertGradients,
     "experts' backward pass",
     kUnrepeatable,
     {{kExperts, kInBf16}, {kClampedExperts, kInBf16}}},
    {Path::kEightBitProducts,
     "8-bit products",
     kExact,
     {{kEightBitLinear, kInBf16}, {kEightBitExperts, kInEightBits}}},
    {Path::kWarpgroups,
     "warpgroup products",
     kExact,
     {{kProjection, kInBf16},
      {kFrozenExperts, kInBf16},
      {kExperts, kInBf16},
      {kEightBitExperts, kInEightBits}}},
    {Path::kTmaProducts, "TMA products", kExact, {{kProjection, kInBf16}}, compare_tma_shapes},
    {Path::kProductsByHead, "products by head", kInexact, {{kLinearByHead, kInBf16}}},
    {Path::kAttention,
     "attention",
     kInexact,
     {{kAttention, kInBf16}, {kCachedAttention, kInBf16}, {kSinks, kInBf16}}},
    {Path::kSplitAttention,
     "split attention",
     kExact,
     {{kCachedAttention, kInBf16}, {kSinks, kInBf16}}},
    {Path::kAttentionGradients,
     "attention's backward pass",
     kUnrepeatable,
     {{kAttention, kInBf16}, {kSinks, kInBf16}}},
    {Path::kWarpgroupAttention,
     "warpgroup attention",
     kExact,
     {{kAttention, kInBf16}, {kCachedAttention, kInBf16}},
     compare_kinds_of_mma},
    {Path::kFixedAddresses, "virtual memory", kExact, {{kReleasedStore, 0}}},
    {Path::kMamba, "Mamba recurrence", kInexact, {{kMamba, kInFp32}, {kCachedMamba, kInFp32}}},
    {Path::kChunkedScan, "chunked scan", kExact, {{kMamba, kInFp32}}},
    {Path::kDeltaRule, "delta rule", kInexact, {{kDeltaRule, kInFp32}}},
    {Path::kHead, "logprobs and sampling", kInexact, {{kHead, kInFp32}, {kFusedHead, kInBf16}}},
    {Path::kDecodeBuffers, "decode buffers", kExact, {{kDecodeStep, 0}}},
    {Path::kOptimizer, "optimizer", kExact, {{kOptimizer, kInFp32}}},
    {Path::kLibraryProducts, "cuBLAS forward products", kExact},
    {Path::kGraphs, "decode graphs", kExact}};

const Check& check_of(Path path) { return *std::ranges::find(kChecks, path, &Check::path); }

const char* verdict(EnabledPaths paths) {
  Fallback worst = Fallback::kExact;
  for (const Check& check : kChecks) {
    if (!paths.has(check.path)) worst = std::max(worst, check.fallback);
  }
  return std::array{"With BF16 weights, sampler and trainer still agree to the bit.",
                    "With BF16 weights, sampler and trainer still agree to the bit, but gradients "
                    "may differ by rounding from run to run.",
                    "Sampler and trainer may now differ by rounding, so train/max_logprob_gap may "
                    "not be 0."}
      .at(static_cast<size_t>(worst));
}

// Says once for each path that a model's sizes are outside its limits.
std::function<void(Path)> refusal_warner(EnabledPaths enabled) {
  struct Unrefused {
    EnabledPaths paths;
    std::mutex mutex = {};
  };
  return [left = std::make_shared<Unrefused>(enabled)](Path path) {
    const std::scoped_lock lock(left->mutex);
    if (!left->paths.has(path)) return;
    left->paths = left->paths.without(path);
    std::cerr << concat("samestep: WARNING: This model's sizes are outside the limits of CUDA's ",
                        check_of(path).name, ". A slower form takes over. ", verdict(left->paths),
                        "\n");
  };
}

}  // namespace

std::vector<CheckSizes> sizes_for_a_card() {
  std::vector<CheckSizes> sizes{
      {1, 150, 29, 272, 1003, {8, 2, 128, 0.09F}, 6, 144, 3, {4, 64, 2, 128, 4}, true},
      {2, 37, 14, 128, 136, {6, 2, 64, 0.125F, 21}, 40, 64, 8, {2, 16, 1, 16, 4}},
      {3, 67, 2, 32, 24, {2, 1, 256, 0.06F}, 4, 16, 2, {1, 2, 1, 136, 2}},
      {4, 19, 1, 16, 16, {2, 1, 576, 0.04F, 0, true}, 2, 16, 1, {1, 2, 1, 16, 2}}};
  sizes[0].delta = {1, 1, 128, 128, 4};
  sizes[2].delta = {1, 2, 136, 3, 2};
  // Decode is in its third span, crosses into its second, and is in its second.
  sizes[0].context_rows = 2 * kSpanKeys + 19;
  sizes[1].context_rows = kSpanKeys - 7;
  sizes[2].context_rows = kSpanKeys + 1;
  return sizes;
}

std::vector<std::pair<Path, std::string>> checked_paths() {
  std::vector<std::pair<Path, std::string>> paths;
  for (const Check& check : kChecks) {
    if (!check.ops.empty()) paths.emplace_back(check.path, check.name);
  }
  return paths;
}

std::string faults_of(const std::function<std::string()>& check) {
  try {
    return check();
  } catch (const std::exception& error) {
    const std::string text = error.what();
    return "\n  " + text.substr(0, text.find('\n'));
  }
}

std::string check_path(const Platform& platform, Path path, const CheckSizes& sizes,
                       bool must_be_taken, std::optional<EnabledPaths> others) {
  const at::NoTF32Guard exact;  // With TF32, the portable ops would fail a correct path.
  bool refused = false;
  Platform watched = platform;
  watched.on_refusal = [&](Path refuser) { refused |= refuser == path; };
  // So that small batches reach the largest tiles, tasks of several spans, and padded rows.
  watched.card.processors = 1;
  watched.most_partials = 8;
  watched.paths = others.value_or(EnabledPaths::before(path)).with(path).with(Path::kGraphs);
  const auto backend = make_backend(watched, watched.paths);
  std::string faults;
  for (const auto& [op, tolerance] : check_of(path).ops) {
    faults += faults_of([&, op = op, tolerance = tolerance] {
      const int64_t portable_runs = *watched.portable_runs;
      const std::string variance = compare_batches(*backend, op, sizes);
      const bool is_ours = *watched.portable_runs == portable_runs;
      return compare_with_portable(*backend, op, sizes, tolerance) + (is_ours ? variance : "");
    });
  }
  if (const auto also = check_of(path).also)
    faults += faults_of([&] { return also(watched, sizes); });
  if (refused && must_be_taken)
    faults += "\n  the sizes are outside its limits, so the portable op ran";
  return faults;
}

void warn_of_failure(const Platform& platform, Path path, const std::string& faults) {
  std::cerr << concat("samestep: WARNING: The self-check of CUDA's ", check_of(path).name,
                      " failed on ", platform.card.name, ":", faults,
                      "\nA slower form takes over. ", verdict(platform.paths.without(path)), "\n");
}

std::shared_ptr<const Backend> make_checked_backend(const Platform& platform,
                                                    const std::vector<CheckSizes>& sizes) {
  const Card& card = platform.card;
  if (card.capability < kLeastCapability) {
    throw InputError("cluster.device: ", card.name, " is sm_", card.capability,
                     ", and BF16 needs sm_", kLeastCapability, " or newer. Use cpu");
  }
  Platform checked = platform;
  checked.paths = EnabledPaths::all();
  EnabledPaths passed;
  for (const Check& check : kChecks) {
    std::string faults;
    for (const CheckSizes& each : sizes) {
      if (faults.empty()) faults = check_path(platform, check.path, each, false, passed);
    }
    if (faults.empty()) {
      passed = passed.with(check.path);
      continue;
    }
    checked.paths = checked.paths.without(check.path);
    warn_of_failure(checked, check.path, faults);
    make_backend(platform, passed)->synchronise();  // Throws if the card is now unusable.
  }
  checked.on_refusal = refusal_warner(checked.paths);
  return make_backend(checked, passed);
}

}  // namespace samestep::cuda
