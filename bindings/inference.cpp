#include "commands/inference.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings.h"
#include "checkpoint/model_fingerprint.h"
#include "core/files.h"
#include "core/json_fields.h"
#include "model/files/model_export.h"
#include "ops/backends.h"

namespace py = pybind11;

namespace samestep {
namespace {

// Lets Ctrl-C through.
void check_signals(int64_t /*done*/, int64_t /*total*/) {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

ModelSource source_of(const std::filesystem::path& folder, const std::string& additions) {
  const nlohmann::json parsed = parse_json(additions, "additions");
  return {folder, read_model_additions({parsed, "additions"})};
}

Precision precision_of(bool bfloat16) {
  return bfloat16 ? Precision::kBfloat16 : Precision::kFloat32;
}

std::optional<double> export_folder(const std::filesystem::path& folder,
                                    const std::string& additions,
                                    const std::filesystem::path& target, bool bfloat16,
                                    const Tokens& stop_ids) {
  return export_model(source_of(folder, additions), target, precision_of(bfloat16), stop_ids,
                      check_signals);
}

void bind_service(py::module_& module) {
  using Update = Service::Update;
  py::class_<Update>(module, "Update")
      .def_readonly("request", &Update::request)
      .def_readonly("index", &Update::index)
      .def_readonly("token_ids", &Update::tokens)
      .def_readonly("logprobs", &Update::logprobs)
      .def_property_readonly(
          "finish_reason",
          [](const Update& update) { return update.finish ? name_of(*update.finish) : nullptr; })
      .def_property_readonly("error", [](const Update& update) { return as_text(update.error); });
  py::class_<Service>(module, "Service")
      .def(py::init<int64_t, int64_t>(), py::arg("max_queue"), py::arg("seed"))
      .def_property_readonly("max_tokens", &Service::max_tokens)
      .def_property_readonly("unfinished", &Service::unfinished)
      .def(
          "submit",
          [](Service& service, Tokens prompt, int64_t n, int64_t max_new_tokens, double temperature,
             double top_p, int64_t top_k, std::optional<int64_t> seed, Tokens stop_ids,
             std::vector<std::string> stop_strings, bool ignore_eos, bool streams) {
            return service.submit({std::move(prompt),
                                   n,
                                   max_new_tokens,
                                   {temperature, top_p, top_k},
                                   seed,
                                   std::move(stop_ids),
                                   std::move(stop_strings),
                                   ignore_eos,
                                   streams});
          })
      .def("cancel", &Service::cancel)
      .def("updates", &Service::take_updates, py::call_guard<py::gil_scoped_release>())
      .def("close", &Service::close);
}

}  // namespace

void bind_inference(py::module_& module) {
  bind_service(module);
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("backend_names", backend_names);
  module.def("has_cuda_kernels", has_cuda_kernels);
  module.def("export_model", export_folder, without_gil);
  module.def(
      "digest_weights",
      [](const std::filesystem::path& folder) { return ModelFingerprint(folder).weights(); },
      without_gil);
  py::class_<Inference>(module, "Inference")
      .def(py::init([](const std::filesystem::path& folder, bool bfloat16,
                       const py::function& notify, const std::string& device,
                       const std::string& additions) {
             const py::gil_scoped_release released;
             return std::make_unique<Inference>(source_of(folder, additions),
                                                precision_of(bfloat16), as_notify(notify), device);
           }),
           py::arg("folder"), py::arg("bfloat16"), py::arg("notify"), py::arg("device") = "cpu",
           py::arg("additions") = "{}")
      .def(
          "logprobs",
          [](const Inference& model, const std::vector<Tokens>& sequences) {
            return model.logprobs(sequences, check_signals);
          },
          without_gil)
      .def(
          "generate",
          [](const Inference& model, const std::vector<Tokens>& prompts, int64_t n,
             int64_t max_new_tokens, double temperature, double top_p, int64_t top_k, int64_t seed,
             const Tokens& stop_ids) {
            return model.generate(prompts,
                                  {n, max_new_tokens, {temperature, top_p, top_k}, seed, stop_ids},
                                  check_signals);
          },
          without_gil)
      .def("serve", [](const Inference& model, Service& service, const py::object& text,
                       std::optional<int64_t> max_tokens, int64_t max_batch_sequences,
                       std::optional<int64_t> cache_tokens) {
        const py::gil_scoped_release released;
        model.serve(service, {max_tokens, max_batch_sequences, cache_tokens}, detokenizer_of(text));
      });
}

}  // namespace samestep
