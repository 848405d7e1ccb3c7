#pragma once

#include <cstdint>

namespace samestep {

// The machine's memory, or less under a container's or a scheduler's limit.
int64_t usable_memory_bytes();

// What this process has resident now, and the most that it has had.
int64_t resident_bytes();
int64_t peak_resident_bytes();

}  // namespace samestep
