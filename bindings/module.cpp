#include <c10/util/Exception.h>
#include <pybind11/stl.h>

#include "bindings.h"
#include "commands/plan/plan.h"
#include "core/error.h"
#include "objectives/sample.h"

namespace py = pybind11;

namespace samestep {
namespace {

void raise(const char* type, const std::string& message) {
  py::set_error(py::module_::import("samestep._errors").attr(type), as_text(message));
}

void translate_errors(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const InputError& error) {
    raise("InputError", error.what());
  } catch (const RunError& error) {
    raise("RunError", error.what());
  } catch (const LostContact& error) {
    raise("LostContact", error.what());
  } catch (const FatalError& error) {
    raise("RunError", error.what());
  } catch (const c10::OutOfMemoryError& error) {
    py::set_error(PyExc_MemoryError, error.what_without_backtrace());
  } catch (const std::exception& error) {
    // torch's CPU allocator has no exception type of its own.
    if (std::string_view(error.what()).find("DefaultCPUAllocator") == std::string_view::npos) throw;
    py::set_error(PyExc_MemoryError, error.what());
  }
}

void bind_samples(py::module_& module) {
  py::class_<Sample>(module, "Sample")
      .def_readonly("token_ids", &Sample::tokens)
      .def_readonly("logprobs", &Sample::sampler_logprobs)
      .def_readonly("score", &Sample::score)
      .def_property_readonly("function_scores",
                             [](const Sample& sample) {
                               const py::dict scores;
                               for (const auto& [name, value, weight] : sample.function_scores)
                                 scores[as_text(name)] = value;
                               return scores;
                             })
      .def_property_readonly("extras", [](const Sample& sample) { return sample.notes.extras; })
      .def_readonly("reward", &Sample::reward)
      .def_readonly("masked", &Sample::masked)
      .def_readonly("advantages", &Sample::advantages)
      .def_property_readonly("finish_reason",
                             [](const Sample& sample) { return name_of(sample.finish); })
      .def_property_readonly("weight_version",
                             [](const Sample& sample) {
                               return sample.turns.empty()
                                          ? std::nullopt
                                          : std::optional(sample.turns[0].weight_version);
                             })
      .def_property_readonly("turns", [](const Sample& sample) {
        std::vector<std::pair<int64_t, int64_t>> spans(sample.turns.size());
        std::ranges::transform(sample.turns, spans.begin(),
                               [](const Turn& turn) { return std::pair(turn.begin, turn.end); });
        return spans;
      });
  py::class_<Group>(module, "Group")
      .def_readonly("row", &Group::row)
      .def_readonly("prompt", &Group::prompt)
      .def_readonly("samples", &Group::samples);
}

}  // namespace
}  // namespace samestep

PYBIND11_MODULE(_engine, module) {
  module.doc() = "Samestep's C++ engine. Internal: use the samestep package.";
  py::register_local_exception_translator(samestep::translate_errors);
  samestep::bind_samples(module);
  samestep::bind_inference(module);
  samestep::bind_run(module);
  samestep::bind_tune(module);
  module.def("plan", &samestep::plan, pybind11::call_guard<pybind11::gil_scoped_release>());
}
