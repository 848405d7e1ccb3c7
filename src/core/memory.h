#pragma once

#include <cstdint>

namespace samestep {

// The machine's memory, or less under a container's or a scheduler's limit.
int64_t usable_memory_bytes();

// The most that this process has had resident.
int64_t peak_resident_bytes();

}  // namespace samestep
