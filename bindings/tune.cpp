#include "commands/tune.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings.h"
#include "ops/backends.h"
#include "ops/tuning/inspect.h"

namespace py = pybind11;

namespace samestep {

void bind_tune(py::module_& module) {
  py::enum_<WeightFormat> formats(module, "WeightFormat");
  for (const WeightFormat format : kWeightFormats) formats.value(name_of(format), format);
  module.def("inspect_config", [](const std::filesystem::path& path, const std::string& device) {
    return as_text(inspect_config(path, name_of_device(device)));
  });
  module.def("tune", [](const std::filesystem::path& model, int64_t tp_size, bool expert_parallel,
                        std::optional<WeightFormat> dtype, const std::vector<int64_t>& batch_sizes,
                        const std::optional<std::filesystem::path>& save_dir, double time_budget,
                        int64_t seed, const std::string& device, const py::function& say,
                        const Heartbeat& heartbeat) {
    const py::gil_scoped_release released;
    tune({model, tp_size, expert_parallel, dtype, batch_sizes, save_dir, time_budget, seed, device},
         as_notify(say), heartbeat);
  });
}

}  // namespace samestep
