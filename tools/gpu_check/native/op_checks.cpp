#include "op_checks.h"

#include "core/error.h"
#include "ops/backends.h"
#include "ops/checks/self_check.h"
#ifdef SAMESTEP_CUDA
#include "ops/cuda/check.h"
#include "ops/cuda/platform.h"
#endif

namespace samestep::gpu_check {
namespace {

#ifdef SAMESTEP_CUDA
using cuda::Path;
using Cases = std::vector<std::pair<std::string, CheckSizes>>;

// A model's widths, with as many rows as the portable op gets through in seconds on the CPU.
Cases production_cases(Path path) {
  constexpr float kScale = 0.0884F;
  constexpr MambaShape kMamba{64, 64, 8, 128, 4};
  CheckSizes qwen{11, 1100, 77, 2048, 5120, {32, 4, 128, kScale}, 128, 384, 8, kMamba, true, 2100};
  // One of 16 ranks' experts, so that each has several tiles of rows.
  CheckSizes nano{12, 1100, 77, 2688, 10304, {32, 2, 128, kScale}, 8, 1856, 6, kMamba, true, 2100};
  if (path == Path::kChunkedScan || path == Path::kMamba) {
    nano.prompt_rows = 150;
    return {{"Nemotron-3-Nano", nano}};
  }
  if (path == Path::kDeltaRule) {
    qwen.prompt_rows = 150;
    qwen.delta = {4, 8, 128, 128, 4};
    return {{"Qwen3.5-9B, on 4 tensor ranks", qwen}};
  }
  if (path == Path::kHead) {
    qwen.outputs = 151936;
    nano.outputs = 131072;
    qwen.prompt_rows = nano.prompt_rows = 101;
  }
  return {{"Qwen3-30B-A3B", qwen}, {"Nemotron-3-Nano", nano}};
}

Cases cases_for(Path path) {
  Cases cases;
  for (const CheckSizes& sizes : cuda::sizes_for_a_card()) {
    cases.emplace_back(concat("ragged ", cases.size() + 1), sizes);
  }
  for (const auto& production : production_cases(path)) cases.push_back(production);
  return cases;
}

std::vector<OpCheck> card_checks(at::Device device) {
  const cuda::Platform platform = cuda::platform_of(device);
  std::vector<OpCheck> checks;
  for (const auto& [path, name] : cuda::checked_paths()) {
    for (const auto& [shapes, sizes] : cases_for(path)) {
      const bool is_beyond_the_card =
          cuda::backward_shared_bytes(sizes.attention) > platform.card.shared_bytes;
      if (path == Path::kAttentionGradients && is_beyond_the_card) continue;
      checks.push_back({name, shapes, [platform, path = path, sizes = sizes] {
                          return cuda::check_path(platform, path, sizes, /*must_be_taken=*/true);
                        }});
    }
  }
  return checks;
}
#else
std::vector<OpCheck> card_checks(at::Device /*device*/) {
  throw InputError("This was built without CUDA");
}
#endif

}  // namespace

std::vector<OpCheck> op_checks(const std::string& device) {
  if (!at::Device(device).is_cpu()) return card_checks(device);
  const std::string fastest = backend_names().front();
  return {{fastest + " kernels", "ragged", [fastest] {
             return compare_with_portable(*named_backend(fastest, Precision::kBfloat16));
           }}};
}

}  // namespace samestep::gpu_check
