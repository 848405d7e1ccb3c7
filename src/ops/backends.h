#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/precision.h"

namespace samestep {

class Backend;

// The kernel sets that this machine runs, fastest first, ending with "portable".
std::vector<std::string> backend_names();

// The backend of one of backend_names(), without its self-check.
std::shared_ptr<const Backend> named_backend(const std::string& name, Precision precision);

// The kernel set that SAMESTEP_KERNELS names, or else all of backend_names().
std::vector<std::string> allowed_backends();

// The first of `names` that passes its self-check. A set that fails is reported on stderr and
// passed over, unless it is the only one, which is an error.
std::shared_ptr<const Backend> choose_backend(
    Precision precision, const std::vector<std::string>& names = allowed_backends());

// The backend for a device such as "cpu" or "cuda:1". It is the portable one if the device has no
// kernels of its own, or if SAMESTEP_KERNELS asks for that.
std::shared_ptr<const Backend> backend_on(const std::string& device, Precision precision);

// The device's model name, which selects tuned configs.
std::string name_of_device(const std::string& device);

// Registers the kernels of a type of device. A build with CUDA has CUDA's registered already.
using BackendMaker = std::function<std::shared_ptr<const Backend>(at::Device)>;
void register_kernels(at::DeviceType type, BackendMaker make);
bool has_cuda_kernels();

}  // namespace samestep
