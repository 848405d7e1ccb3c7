#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <string>

#include "core/precision.h"
#include "model/parameter_table.h"
#include "model/safetensors.h"

namespace samestep {

// Safetensors files that hold one value for each element of each parameter: weights, masters or an
// optimizer's moments. Opening them checks names, shapes and types against the table.
class ParameterReader {
 public:
  ParameterReader(const ParameterTable& table, const std::filesystem::path& folder,
                  const std::string& stem);

  // In FP32. A value that is not finite is refused.
  at::Tensor read(ParameterId id) const;

 private:
  void check_tensor(const std::string& name, const std::vector<int64_t>& shape) const;
  at::Tensor read_stored(const std::string& name) const;

  const ParameterTable& table_;
  std::filesystem::path folder_;
  TensorFiles files_;
};

void write_parameters(const ParameterTable& table, const std::filesystem::path& folder,
                      const std::string& stem, Precision precision,
                      const std::function<at::Tensor(ParameterId)>& values_of);

}  // namespace samestep
