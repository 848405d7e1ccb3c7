#pragma once

#include <array>
#include <cstdint>
#include <optional>

// Hopper's warpgroup MMA, for factors with the 128-byte swizzle.
namespace samestep::emulator {

struct WarpgroupMma {
  float* sums;
  int tiles;
  bool is_e4m3;
  uint64_t a;
  uint64_t b;
  bool adds;
  bool transposes_a;  // The manual calls such a factor MN-major, and the others K-major.
  bool transposes_b;
  std::optional<std::array<uint32_t, 4>> a_in_registers = {};  // In place of its descriptor.
};

void begin_warpgroup_mmas();
// The sums are poisoned at once. Shared memory is read, and they are written, only at the finish.
void start_warpgroup_mma(const WarpgroupMma& mma);
void commit_warpgroup_mmas();
void finish_warpgroup_mmas(int pending_groups);

}  // namespace samestep::emulator
