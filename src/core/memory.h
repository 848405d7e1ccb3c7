#pragma once

#include <cstdint>

namespace samestep {

int64_t physical_memory_bytes();

// The most that this process has had resident.
int64_t peak_resident_bytes();

}  // namespace samestep
