#pragma once

#include <array>
#include <cstdint>
#include <vector>

// Hopper's barriers in shared memory, and the copies of boxes that end their phases.
namespace samestep::emulator {

struct Barrier {
  int32_t bytes;  // Those that the phase still expects.
  uint8_t arrivals;
  uint8_t missing;
  uint8_t parity;
};

using Line = std::array<uint16_t, 64>;

void init_barrier(Barrier* barrier, int arrivals);
void arrive(Barrier* barrier, int expected_bytes);
void wait_for_phase(Barrier* barrier, int parity);

// The destination is poisoned at once, and gets its lines, swizzled, only when they are waited for.
void start_box(void* to, std::vector<Line> lines, Barrier* barrier);

}  // namespace samestep::emulator
