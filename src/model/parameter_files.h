#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "model/parameter_table.h"
#include "model/safetensors.h"
#include "ops/weight.h"

namespace samestep {

// Safetensors files that hold one value for each element of each parameter: weights, masters or an
// optimizer's moments. Opening them checks names, shapes and types against the table. A value that
// is not finite is refused when it is read.
class ParameterReader {
 public:
  ParameterReader(const ParameterTable& table, const std::filesystem::path& folder,
                  const std::string& stem);

  // In FP32. 8-bit tensors are widened.
  Tensor read(ParameterId id) const;

  // Whether all its parts are stored in 8 bits, and so can be read as they are.
  bool is_quantised(ParameterId id) const;
  Quantised read_quantised(ParameterId id) const;

 private:
  const TensorInfo& require(const std::string& name, const std::vector<int64_t>& shape) const;
  void check_values(const std::string& name, const std::vector<int64_t>& shape) const;
  void check_scales(const std::string& name, std::vector<int64_t> shape) const;
  bool holds_codes(const std::string& name) const;
  std::string place(const std::string& name) const;
  Tensor read_stored(const std::string& name) const;
  Quantised read_codes(const std::string& name) const;

  const ParameterTable& table_;
  std::filesystem::path folder_;
  TensorFiles files_;
};

// `passengers`, if it is given, holds the table's passenger tensors, which are copied.
void write_parameters(const ParameterTable& table, const std::filesystem::path& folder,
                      const std::string& stem, Precision precision,
                      const std::function<Tensor(ParameterId)>& values_of,
                      const TensorFiles* passengers = nullptr);

}  // namespace samestep
