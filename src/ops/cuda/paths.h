#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>

namespace samestep::cuda {

// The CUDA backend's fast paths. Each is checked, and enabled or disabled, by itself.
enum class Path : uint8_t {
  kEmbedding,
  kProducts,
  kWidening,
  kRmsNorm,
  kHeadNormRope,
  kActivation,
  kRouting,
  kFusedExperts,
  kFusedEightBitExperts,
  kGroupedExperts,
  kSumRows,
  kFlashAttention,
  kPagedAttention,
  kChunkedScan,
  kMambaStep,
  kHead,
  kOptimizer,
};

class EnabledPaths {
 public:
  static EnabledPaths all() { return EnabledPaths(Bits().set()); }
  static EnabledPaths only(Path path) {
    return EnabledPaths(Bits().set(static_cast<size_t>(path)));
  }

  EnabledPaths with(Path path) const { return EnabledPaths(bits_ | only(path).bits_); }
  EnabledPaths without(Path path) const {
    return EnabledPaths(Bits(bits_).reset(static_cast<size_t>(path)));
  }
  bool has(Path path) const { return bits_.test(static_cast<size_t>(path)); }
  bool operator==(const EnabledPaths&) const = default;

 private:
  using Bits = std::bitset<static_cast<size_t>(Path::kOptimizer) + 1>;
  explicit EnabledPaths(Bits bits) : bits_(bits) {}

  Bits bits_;
};

}  // namespace samestep::cuda
