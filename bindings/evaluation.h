#pragma once

#include "bindings.h"
#include "objectives/evaluation.h"

// The findings of `samestep eval`, under the keys of its JSON.
namespace samestep {

inline pybind11::dict as_dict(const PromptMean& value) {
  using namespace pybind11::literals;
  return pybind11::dict("mean"_a = value.mean, "standard_error"_a = value.standard_error,
                        "prompts"_a = value.prompts);
}

inline pybind11::dict as_dict(const ScoreSummary& summary) {
  using namespace pybind11::literals;
  const pybind11::dict pass_at_k;
  for (const auto& [k, value] : summary.pass_at_k) pass_at_k[pybind11::int_(k)] = as_dict(value);
  return pybind11::dict("pass_at_k"_a = pass_at_k, "score"_a = as_dict(summary.score));
}

inline pybind11::dict as_dict(const Evaluation& found) {
  using namespace pybind11::literals;
  const pybind11::dict functions;
  for (const auto& [name, summary] : found.functions) functions[as_text(name)] = as_dict(summary);
  return pybind11::dict("prompts"_a = found.prompts, "samples"_a = found.samples,
                        "unscored_samples"_a = found.unscored_samples,
                        **as_dict(static_cast<const ScoreSummary&>(found)),
                        "functions"_a = functions, "length"_a = as_dict(found.length),
                        "truncation_rate"_a = as_dict(found.truncation_rate),
                        "groups_with_gradient"_a = as_dict(found.groups_with_gradient));
}

}  // namespace samestep
