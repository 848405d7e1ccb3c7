#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "model/files/safetensors.h"
#include "model/parameter_table.h"
#include "ops/weight.h"

namespace samestep {

// Shares a table's stored tensors out among ranks, which write what ParameterReader reads. Each
// rank writes files of its own, and needs no word with the others.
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

}  // namespace samestep
