#include "custom_functions.h"

#include <pybind11/numpy.h>

namespace py = pybind11;
using namespace py::literals;

namespace samestep {
namespace {

template <class T>
py::array_t<T> as_array(const std::vector<T>& values) {
  return py::array_t<T>(std::ssize(values), values.data());
}

template <class T>
std::vector<T> from_array(py::handle values) {
  const auto array = values.cast<py::array_t<T, py::array::c_style | py::array::forcecast>>();
  return {array.data(), array.data() + array.size()};
}

// The edge has described the failure. As a RunError, it lets every rank go on to save.
template <class... Arguments>
py::object call_user(const py::object& functions, const char* name, const Arguments&... arguments) {
  try {
    return functions.attr(name)(arguments...);
  } catch (const py::error_already_set& error) {
    throw RunError(message_of(error));
  }
}

TokenLosses call_loss(const py::object& functions, const TokenColumns& columns) {
  const py::gil_scoped_acquire gil;
  const auto& [logprobs, unfiltered, entropy, old, sampler, reference, advantages, index, weights] =
      columns;
  const py::dict named(
      "logprobs"_a = as_array(logprobs), "unfiltered_logprobs"_a = as_array(unfiltered),
      "entropy"_a = as_array(entropy), "old_logprobs"_a = as_array(old),
      "sampler_logprobs"_a = as_array(sampler), "reference_logprobs"_a = as_array(reference),
      "advantages"_a = as_array(advantages), "sample_index"_a = as_array(index));
  const py::tuple found = call_user(functions, "loss", named, as_array(weights));
  return {from_array<float>(found[0]), from_array<float>(found[1]), from_array<float>(found[2]),
          from_array<float>(found[3])};
}

}  // namespace

RunConfig config_with_functions(const std::string& json, const py::object& functions) {
  RunConfig config = parse_run_config(json);
  if (std::optional<CustomLoss>& loss = config.grpo.loss.custom)
    loss->function = [&functions](const TokenColumns& in) { return call_loss(functions, in); };
  if (functions.attr("advantage").is_none()) return config;
  config.grpo.advantages.custom = [&functions](const std::vector<double>& rewards) {
    const py::gil_scoped_acquire gil;
    return from_array<double>(call_user(functions, "advantage", as_array(rewards)));
  };
  return config;
}

}  // namespace samestep
