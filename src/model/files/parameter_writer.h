#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>

#include "model/files/parameter_files.h"
#include "parallel/redistribution.h"

namespace samestep {

// Writes what ParameterReader reads, from values that are spread over ranks. Each stored tensor is
// put together on one rank, and the ranks write their files at the same time.
class ParameterWriter {
 public:
  // Gives this rank's FP32 values of a parameter.
  using Values = std::function<Tensor(ParameterId)>;

  // By parameter, `owned` gives every value to one rank. Frozen parameters are not written.
  ParameterWriter(const ParameterTable& table, const RankGroup& ranks,
                  std::span<const Placement> owned);

  // Every rank calls it. One that fails to write still serves the others before it throws.
  // `passengers`, if it is given, holds the table's passenger tensors, which are copied.
  void write(const std::filesystem::path& folder, const std::string& stem, Precision precision,
             const Values& values_of, const TensorFiles* passengers = nullptr) const;

 private:
  const ParameterTable& table_;
  ParameterFiles files_;
  Redistribution redistribution_;
};

}  // namespace samestep
