#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "model/files/safetensors.h"
#include "model/parameter_table.h"
#include "ops/weight.h"

namespace samestep {

// Safetensors files that hold one value for each element of each parameter: weights, masters or an
// optimizer's moments. Opening them checks names, shapes and types against the table. A value that
// is not finite is refused when it is read.
class ParameterReader {
 public:
  ParameterReader(ParameterTable table, const std::filesystem::path& folder,
                  const std::string& stem);

  // Fills a contiguous FP32 tensor with these boxes, and reads nothing else. Of 8-bit tensors,
  // which it widens, it reads whole rows, and all the scales. Of a stack that is stored in another
  // order, it reads whole matrices.
  void read(ParameterId id, const Boxes& boxes, const Tensor& into) const;

  // These rows of a parameter, whole, in FP32.
  Tensor read_rows(ParameterId id, Interval rows) const;

  const ParameterTable& table() const { return table_; }

  // Whether all its parts are stored in 8 bits, and so can be read as they are.
  bool is_quantised(ParameterId id) const;
  Quantised read_quantised(ParameterId id) const;

 private:
  const TensorInfo& require(const std::string& name, const std::vector<int64_t>& shape) const;
  void check_values(const std::string& name, const std::vector<int64_t>& shape) const;
  void check_scales(const std::string& name, std::vector<int64_t> shape) const;
  bool holds_codes(const std::string& name) const;
  bool holds_mxfp4(const StoredTensor& part) const;
  void check_mxfp4(const StoredTensor& part, int64_t columns) const;
  Tensor read_matrix(const StoredTensor& part, int64_t index) const;
  void read_part(const Parameter& parameter, const StoredTensor& part, const Box& box,
                 const Tensor& into) const;
  void read_box(ParameterId id, const Box& box, const Tensor& into) const;

  ParameterTable table_;
  std::filesystem::path folder_;
  TensorFiles files_;
};

// A whole tensor, in the type that it is stored in.
Tensor read_stored_tensor(const TensorFiles& files, const std::string& name);

// The table's passenger tensors, as an export has them: untouched, except that 8-bit ones are
// widened to BF16, since the export's config has no quantisation. The second gives one's bytes.
std::vector<TensorInfo> exported_passengers(const ParameterTable& table, const TensorFiles& files);
Tensor read_passenger(const ParameterTable& table, const TensorFiles& files,
                      const std::string& name);

// Fills a contiguous FP32 tensor on any device, one box at a time, through matrices on the host.
using FillBox = std::function<void(const Box& box, const Tensor& values)>;
void fill_boxes(const Boxes& boxes, const Tensor& into, const FillBox& fill);

}  // namespace samestep
