#include "ops/backends.h"

#include <c10/util/env.h>

#include <iostream>
#include <map>
#include <mutex>
#include <unordered_map>

#include "core/error.h"
#include "core/processor.h"
#include "ops/checks/parity_check.h"
#include "ops/checks/self_check.h"
#include "ops/cpu/backend.h"
#ifdef SAMESTEP_CUDA
#include "ops/cuda/backend.h"
#endif

namespace samestep {
namespace {

constexpr const char* kPortable = "portable";

std::string faults_of(const Backend& backend) {
  std::string faults = compare_with_portable(backend);
  for (const CheckedOp op : {CheckedOp::kProjection, CheckedOp::kCachedAttention})
    faults += compare_batches(backend, op, {.context_rows = 45});
  return faults;
}

std::shared_ptr<const Backend> first_sound_backend(const std::vector<std::string>& names,
                                                   Precision precision) {
  for (const std::string& name : names) {
    auto backend = named_backend(name, precision);
    const std::string faults = name == kPortable ? "" : faults_of(*backend);
    if (faults.empty()) return backend;
    const std::string report = concat("The ", name, " kernels failed their self-check:", faults);
    if (names.size() == 1) throw RunError(report, "\nUnset SAMESTEP_KERNELS to use another set.");
    std::cerr << "samestep: WARNING: " << report << "\nSlower kernels take over.\n";
  }
  throw std::logic_error("The portable backend is always there.");
}

std::string forced_kernels() { return c10::utils::get_env("SAMESTEP_KERNELS").value_or(""); }

struct DeviceKernels {
  static DeviceKernels& instance() {
    // Never destroyed: by then a device's runtime may have gone.
    static DeviceKernels* const kKernels = new DeviceKernels();
    return *kKernels;
  }

  std::mutex mutex;
  std::map<at::DeviceType, BackendMaker> makers{
#ifdef SAMESTEP_CUDA
      {at::kCUDA, cuda::backend_of_card}
#endif
  };
  std::unordered_map<at::Device, std::shared_ptr<const Backend>> checked;
};

}  // namespace

std::vector<std::string> backend_names() {
  std::vector<std::string> names;
  for (const cpu::Kernels& kernels : cpu::runnable_kernels()) names.emplace_back(kernels.name);
  names.emplace_back(kPortable);
  return names;
}

std::shared_ptr<const Backend> named_backend(const std::string& name, Precision precision) {
  if (name == kPortable) return std::make_shared<Backend>(precision);
  std::string others;
  for (const cpu::Kernels& kernels : cpu::runnable_kernels()) {
    if (kernels.name == name) return std::make_shared<cpu::CpuBackend>(kernels, precision);
    others += concat(kernels.name, ", ");
  }
  throw InputError("SAMESTEP_KERNELS: this machine cannot run \"", name,
                   "\". Choose from: ", others, kPortable);
}

std::vector<std::string> allowed_backends() {
  const std::string forced = forced_kernels();
  return forced.empty() ? backend_names() : std::vector{forced};
}

std::shared_ptr<const Backend> choose_backend(Precision precision,
                                              const std::vector<std::string>& names) {
  static std::mutex mutex;
  static std::map<std::pair<std::vector<std::string>, Precision>, std::shared_ptr<const Backend>>
      checked;
  const std::scoped_lock lock(mutex);
  auto& backend = checked[{names, precision}];
  if (!backend) backend = first_sound_backend(names, precision);
  return backend;
}

std::shared_ptr<const Backend> backend_on(const std::string& name, Precision precision) {
  at::Device device(name);
  if (device.is_cpu()) return choose_backend(precision);
  if (!device.has_index()) device.set_index(0);

  DeviceKernels& kernels = DeviceKernels::instance();
  const std::scoped_lock lock(kernels.mutex);
  const std::string forced = forced_kernels();
  if (forced == kPortable || !kernels.makers[device.type()]) {
    return std::make_shared<Backend>(precision, device);
  }
  if (!forced.empty()) {
    throw InputError("SAMESTEP_KERNELS: ", name, " cannot run \"", forced,
                     "\". Unset it, or choose ", kPortable);
  }
  if (precision != Precision::kBfloat16) {
    throw InputError("The kernels of ", name, " run in bfloat16 only. For float32, use the CPU");
  }
  auto& backend = kernels.checked[device];
  if (!backend) backend = kernels.makers[device.type()](device);
  return backend;
}

std::string name_of_device(const std::string& device) {
  return at::Device(device).is_cpu() ? processor_name()
                                     : backend_on(device, Precision::kBfloat16)->device_name();
}

void register_kernels(at::DeviceType type, BackendMaker make) {
  DeviceKernels& kernels = DeviceKernels::instance();
  const std::scoped_lock lock(kernels.mutex);
  kernels.makers[type] = std::move(make);
  kernels.checked.clear();
}

bool has_cuda_kernels() {
  DeviceKernels& kernels = DeviceKernels::instance();
  const std::scoped_lock lock(kernels.mutex);
  return kernels.makers[at::kCUDA] != nullptr;
}

}  // namespace samestep
