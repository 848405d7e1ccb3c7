#include "ops/cuda/check.h"

#include <ATen/Context.h>

#include <algorithm>
#include <iostream>

#include "core/error.h"

namespace samestep::cuda {
namespace {

// Of a result's largest magnitude.
constexpr double kInFp32 = 1e-4;
// Tensor cores take in BF16 what the portable ops leave in FP32: queries, shares and gradients.
constexpr double kInBf16 = 0x1p-6;
// Between the experts' products, a last-bit difference can become a whole E4M3 step.
constexpr double kInEightBits = 0x1p-5;

struct Check {
  Path path;
  const char* name;
  std::vector<std::pair<CheckedOp, double>> ops;  // Each with its tolerance.
};

const std::vector<Check>& checks() {
  using enum CheckedOp;
  static const std::vector<Check> kChecks{
      {Path::kEmbedding, "embedding", {{kEmbed, kInFp32}, {kEightBitLinear, kInFp32}}},
      {Path::kProducts, "cuBLAS products", {{kLinear, kInBf16}, {kEightBitLinear, kInBf16}}},
      {Path::kWidening, "widening of 8-bit operands", {{kEightBitLinear, kInBf16}}},
      {Path::kRmsNorm, "RMS norm", {{kRmsNorm, kInFp32}}},
      {Path::kHeadNormRope, "head norm and RoPE", {{kHeadNormAndRope, kInFp32}}},
      {Path::kActivation, "activation", {{kActivate, kInFp32}}},
      {Path::kRouting, "routing", {{kRoute, kInFp32}}},
      {Path::kFusedExperts, "fused experts", {{kFrozenExperts, kInBf16}}},
      {Path::kFusedEightBitExperts, "fused 8-bit experts", {{kEightBitExperts, kInEightBits}}},
      {Path::kGroupedExperts,
       "grouped experts",
       {{kExperts, kInBf16}, {kEightBitExperts, 2 * kInEightBits}}},
      {Path::kSumRows, "sum of experts' rows", {{kSumRows, kInFp32}}},
      {Path::kFlashAttention,
       "flash attention",
       {{kAttention, kInBf16}, {kCachedAttention, kInBf16}}},
      {Path::kPagedAttention, "paged attention", {{kCachedAttention, kInBf16}}},
      {Path::kChunkedScan, "chunked scan", {{kMamba, kInFp32}, {kCachedMamba, kInFp32}}},
      {Path::kMambaStep, "Mamba step", {{kCachedMamba, kInFp32}}},
      {Path::kHead, "logprobs and sampling", {{kHead, kInFp32}}},
      {Path::kOptimizer, "optimizer", {{kOptimizer, kInFp32}}}};
  return kChecks;
}

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace

std::vector<CheckSizes> sizes_for_a_card() {
  return {{1, 150, 29, 272, 1003, {8, 2, 128, 0.09F}, 6, 144, 3, {4, 64, 2, 128, 4}, true},
          {2, 37, 14, 128, 136, {6, 2, 64, 0.125F}, 40, 64, 8, {2, 16, 1, 16, 4}}};
}

std::vector<std::pair<Path, std::string>> checked_paths() {
  std::vector<std::pair<Path, std::string>> paths;
  for (const Check& check : checks()) paths.emplace_back(check.path, check.name);
  return paths;
}

std::string check_path(const Platform& platform, Path path, const CheckSizes& sizes,
                       bool must_be_taken) {
  const at::NoTF32Guard exact;  // With TF32, the portable ops would fail a correct path.
  bool refused = false;
  Platform watched = platform;
  watched.on_refusal = [&] { refused = true; };
  // Only the products reach the widening.
  const Path caller = path == Path::kWidening ? Path::kProducts : path;
  const auto backend = make_backend(watched, EnabledPaths::only(path).with(caller));
  std::string faults;
  for (const auto& [op, tolerance] : std::ranges::find(checks(), path, &Check::path)->ops) {
    try {
      faults += compare_with_portable(*backend, op, sizes, tolerance);
    } catch (const std::exception& error) {
      faults += "\n  " + first_line(error.what());
    }
  }
  if (refused && must_be_taken)
    faults += "\n  the sizes are outside its limits, so the portable op ran";
  return faults;
}

std::shared_ptr<const Backend> make_checked_backend(const Platform& platform,
                                                    const std::vector<CheckSizes>& sizes) {
  const Card& card = platform.card;
  if (card.capability < kLeastCapability) {
    throw InputError("cluster.device: ", card.name, " is sm_", card.capability,
                     ", and BF16 needs sm_", kLeastCapability, " or newer. Use cpu");
  }
  EnabledPaths sound = EnabledPaths::all();
  for (const Check& check : checks()) {
    std::string faults;
    for (const CheckSizes& each : sizes) {
      if (faults.empty()) faults = check_path(platform, check.path, each);
    }
    if (faults.empty()) continue;
    sound = sound.without(check.path);
    std::cerr << concat("samestep: WARNING: The self-check of CUDA's ", check.name, " failed on ",
                        platform.card.name, ":", faults,
                        "\nA slower form takes over, for this op alone.\n");
    make_backend(platform, sound)->synchronise();  // Throws if the card is now unusable.
  }
  return make_backend(platform, sound);
}

}  // namespace samestep::cuda
