#include "commands/plan/plan.h"

#include "bindings.h"

namespace py = pybind11;

namespace samestep {

void bind_plan(py::module_& module) {
  module.def("plan", &plan, py::call_guard<py::gil_scoped_release>());
}

}  // namespace samestep
