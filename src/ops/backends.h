#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/precision.h"

namespace samestep {

class Backend;

// The kernel sets that this machine runs, fastest first, ending with "portable".
std::vector<std::string> backend_names();

// One of backend_names(), unchecked.
std::shared_ptr<const Backend> named_backend(const std::string& name, Precision precision);

// The one that SAMESTEP_KERNELS names, or else the fastest. It has passed its self-check: a set
// that fails is reported on stderr and passed over, unless it was forced, which is an error.
std::shared_ptr<const Backend> choose_backend(Precision precision);

}  // namespace samestep
