#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>

namespace samestep::cuda {

// The CUDA backend's fast paths, in the order of their checks. Each is enabled or disabled by
// itself, and may build on those before it.
enum class Path : uint8_t {
  kEmbedding,
  kRmsNorm,
  kHeadNormRope,
  kGate,
  kProducts,
  kFp32Products,
  kRouting,
  kSumRows,
  kExperts,
  kExpertGradients,
  kEightBitProducts,
  kWarpgroups,
  kTmaProducts,
  kProductsByHead,
  kAttention,
  kSplitAttention,
  kAttentionGradients,
  kWarpgroupAttention,
  kFixedAddresses,
  kMamba,
  kChunkedScan,
  kDeltaRule,
  kHead,
  kDecodeBuffers,
  kOptimizer,
  // These two are checked when they are first used, for each size.
  kLibraryProducts,
  kGraphs,
};

// cuBLAS is offered a forward product's rows in multiples of this, and graphs take fewer.
constexpr int64_t kLibraryRows = 1024;

class EnabledPaths {
 public:
  EnabledPaths() = default;
  static EnabledPaths all() { return EnabledPaths(Bits().set()); }
  static EnabledPaths before(Path path) {
    return EnabledPaths(Bits((uint64_t{1} << static_cast<size_t>(path)) - 1));
  }

  EnabledPaths with(Path path) const {
    return EnabledPaths(Bits(bits_).set(static_cast<size_t>(path)));
  }
  EnabledPaths without(Path path) const {
    return EnabledPaths(Bits(bits_).reset(static_cast<size_t>(path)));
  }
  bool has(Path path) const { return bits_.test(static_cast<size_t>(path)); }

 private:
  using Bits = std::bitset<static_cast<size_t>(Path::kGraphs) + 1>;
  explicit EnabledPaths(Bits bits) : bits_(bits) {}

  Bits bits_;
};

}  // namespace samestep::cuda
