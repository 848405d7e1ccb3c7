#pragma once

#include <memory>

#include "core/precision.h"
#include "kernels/cpu/kernels.h"

namespace samestep {

class Backend;

// The ops on one instruction set's kernels. This is the backend that keeps the parity contract.
std::shared_ptr<const Backend> make_cpu_backend(const cpu::Kernels& kernels, Precision precision);

}  // namespace samestep
