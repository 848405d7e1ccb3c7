#pragma once

#include <pybind11/pybind11.h>

#include "core/types.h"

namespace samestep {

void bind_inference(pybind11::module_& module);
void bind_run(pybind11::module_& module);
void bind_tune(pybind11::module_& module);

// A message may quote a path or a damaged file, whose bytes need not be UTF-8.
inline pybind11::object as_text(const std::string& message) {
  return pybind11::bytes(message).attr("decode")("utf-8", "replace");
}

// For calls made without the GIL. `say` must outlive them.
inline Notify as_notify(const pybind11::function& say) {
  return [&say](const std::string& line) {
    const pybind11::gil_scoped_acquire gil;
    say(as_text(line));
  };
}

}  // namespace samestep
