#pragma once

#include <pybind11/pybind11.h>

namespace samestep {

void bind_inference(pybind11::module_& module);
void bind_run(pybind11::module_& module);

}  // namespace samestep
