#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/error.h"
#include "rollout/request.h"

namespace samestep {

void bind_inference(pybind11::module_& module);
void bind_run(pybind11::module_& module);
void bind_tune(pybind11::module_& module);

// A message may quote a path or a damaged file, whose bytes need not be UTF-8.
inline pybind11::object as_text(const std::string& message) {
  return pybind11::bytes(message).attr("decode")("utf-8", "replace");
}

// Python's text may hold lone surrogates, which a plain cast refuses.
inline std::string as_utf8(const pybind11::str& text) {
  return text.attr("encode")("utf-8", "replace").cast<std::string>();
}

inline const char* name_of(Finish finish) { return finish == Finish::kStop ? "stop" : "length"; }

// Without the stack that what() adds. Needs the GIL.
inline std::string message_of(const pybind11::error_already_set& error) {
  return as_utf8(pybind11::str(error.value()));
}

// Needs the GIL.
inline bool is_lost_contact(const pybind11::error_already_set& error) {
  return error.matches(pybind11::module_::import("samestep._errors").attr("LostContact"));
}

// The engine runs without the GIL, and takes it for each call to the edge.
template <class Result = void, class... Arguments>
Result call(const pybind11::object& target, const char* method, Arguments&&... arguments) {
  const pybind11::gil_scoped_acquire gil;
  try {
    return target.attr(method)(std::forward<Arguments>(arguments)...).template cast<Result>();
  } catch (const pybind11::error_already_set& error) {
    if (is_lost_contact(error)) throw LostContact(message_of(error));
    throw;
  }
}

// `text` must outlive the result.
inline Detokenizer detokenizer_of(const pybind11::object& text) {
  return [&text](std::span<const Token> ids) {
    return call<std::string>(text, "decode", Tokens(ids.begin(), ids.end()), /*keep_special=*/true);
  };
}

// For calls made without the GIL. `say` must outlive them.
inline Notify as_notify(const pybind11::function& say) {
  return [&say](const std::string& line) {
    const pybind11::gil_scoped_acquire gil;
    say(as_text(line));
  };
}

}  // namespace samestep
