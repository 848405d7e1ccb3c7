#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "model/files/safetensors.h"
#include "model/parameter_table.h"
#include "ops/weight.h"
#include "parallel/redistribution.h"

namespace samestep {

// Assigns a table's stored tensors to ranks, which write what ParameterReader reads. Each rank
// writes its own files, without communicating.
class ParameterFiles {
 public:
  // Gives the values of one stored tensor: these rows of a parameter.
  using Rows = std::function<Tensor(ParameterId, Interval rows)>;

  ParameterFiles(ParameterTable table, int64_t ranks, int64_t rank);

  // By parameter, what each rank writes.
  std::vector<Placement> placements() const;
  at::ScalarType type_of(ParameterId id, Precision precision) const;

  // Asks for this rank's tensors in the table's order. `passengers`, if it is given, holds the
  // table's passenger tensors, which are copied.
  void write(const std::filesystem::path& folder, const std::string& stem, Precision precision,
             const Rows& values_of, const TensorFiles* passengers) const;

 private:
  struct Entry {
    ParameterId id;
    size_t part;
    Interval rows;
    int64_t writer;
  };

  ParameterTable table_;
  int64_t ranks_;
  int64_t rank_;
  std::vector<Entry> entries_;  // By writer, then in the table's order.
};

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
