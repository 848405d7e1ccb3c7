#pragma once

#include <cstdint>

#include "core/types.h"

namespace samestep {

// Derives performance/* from a step's token count and timings, and adds memory/peak_bytes.
void add_throughput(Metrics& metrics, int64_t samples);

}  // namespace samestep
