#include "model/parameter_files.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/error.h"
#include "core/types.h"

namespace samestep {
namespace {

constexpr const char* kCodeType = "F8_E4M3";
// Despite the name, a code is multiplied by it.
constexpr const char* kScaleSuffix = "_scale_inv";

bool is_float(const std::string& dtype) {
  return dtype == "F32" || dtype == "BF16" || dtype == "F16";
}
bool is_exponent(const std::string& dtype) { return dtype == "U8" || dtype == "F8_E8M0"; }

at::ScalarType scalar_type(const std::string& dtype) {
  static const std::map<std::string, at::ScalarType> kTypes{{"F32", at::kFloat},
                                                            {"BF16", at::kBFloat16},
                                                            {"F16", at::kHalf},
                                                            {kCodeType, at::kFloat8_e4m3fn}};
  return is_exponent(dtype) ? at::kFloat8_e8m0fnu : kTypes.at(dtype);
}

// The stored tensor of this shape that begins at a parameter's `row`.
Tensor part_of(const Tensor& values, int64_t row, at::IntArrayRef shape) {
  const int64_t first = values.dim() == 1 ? row : row * values.size(-1);
  return values.view(-1).narrow(0, first, c10::multiply_integers(shape)).view(shape);
}

std::span<std::byte> bytes_of(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace

ParameterReader::ParameterReader(const ParameterTable& table, const std::filesystem::path& folder,
                                 const std::string& stem)
    : table_(table), folder_(folder), files_(folder, stem) {
  std::set<std::string> known;
  for (const Parameter& parameter : table.parameters) {
    for (const StoredTensor& part : parameter.parts) {
      known.insert(part.name);
      if (table.quantisation && parameter.is_product() && holds_codes(part.name)) {
        check_scales(part.name, require(part.name, parameter.shape_of(part)).shape);
        known.insert(part.name + kScaleSuffix);
      } else {
        check_values(part.name, parameter.shape_of(part));
      }
    }
  }
  for (const auto& [name, id] : table.aliases) {
    if (files_.find(name) != nullptr) check_values(name, table.parameters[id].shape());
    known.insert(name);
  }
  for (const std::string& name : files_.names()) {
    // Old checkpoints saved RoPE's frequencies, which follow from the config.
    if (known.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    if (table.is_passenger(name)) continue;
    throw InputError(place(name), " has no place in the model that config.json describes");
  }
}

std::string ParameterReader::place(const std::string& name) const {
  return concat(files_.file_of(name).string(), ": tensor ", name);
}

bool ParameterReader::holds_codes(const std::string& name) const {
  const TensorInfo* info = files_.find(name);
  return info != nullptr && info->dtype == kCodeType;
}

const TensorInfo& ParameterReader::require(const std::string& name,
                                           const std::vector<int64_t>& shape) const {
  const TensorInfo* info = files_.find(name);
  if (info == nullptr) {
    throw InputError(folder_.string(), ": tensor ", name,
                     " is missing, and config.json calls for it");
  }
  if (info->shape != shape) {
    throw InputError(place(name), " has shape ", at::IntArrayRef(info->shape),
                     ", but config.json gives ", at::IntArrayRef(shape));
  }
  return *info;
}

void ParameterReader::check_values(const std::string& name,
                                   const std::vector<int64_t>& shape) const {
  const std::string& dtype = require(name, shape).dtype;
  if (is_float(dtype)) return;
  throw InputError(place(name), " is ", dtype, ". Supported: F32, BF16, F16, and ", kCodeType,
                   " for the matrices of a model with a quantization_config");
}

void ParameterReader::check_scales(const std::string& name, std::vector<int64_t> shape) const {
  const ScaleBlock block = scale_block(*table_.quantisation);
  shape.end()[-2] = ceil_div(shape.end()[-2], block.outputs);
  shape.back() = ceil_div(shape.back(), block.inputs);
  const std::string& dtype = require(name + kScaleSuffix, shape).dtype;
  const bool mx = table_.quantisation == WeightFormat::kMxFp8;
  if (is_exponent(dtype) || (is_float(dtype) && !mx)) return;
  throw InputError(place(name + kScaleSuffix), " is ", dtype,
                   ". Supported: ", mx ? "" : "F32, BF16, F16, ", "F8_E8M0, U8");
}

Tensor ParameterReader::read_stored(const std::string& name) const {
  const TensorInfo& info = *files_.find(name);
  Tensor stored = at::empty(info.shape, scalar_type(info.dtype));
  files_.read(name, bytes_of(stored));
  return stored;
}

Quantised ParameterReader::read_codes(const std::string& name) const {
  const WeightFormat format = *table_.quantisation;
  const Tensor codes = read_stored(name);
  if (codes.view(at::kByte).bitwise_and(0x7f).max().item<int>() == 0x7f) {
    throw InputError(place(name), " holds NaN");
  }
  const Tensor stored = read_stored(name + kScaleSuffix);
  const Tensor scales = stored.to(at::kFloat);
  if (!scales.isfinite().all().item<bool>()) {
    throw InputError(place(name + kScaleSuffix), " holds NaN or infinity");
  }
  if (format == WeightFormat::kMxFp8) return {format, codes, stored.view(at::kByte)};
  return {format, codes,
          scales.repeat_interleave(scale_block(format).outputs, -2).narrow(-2, 0, codes.size(-2))};
}

bool ParameterReader::is_quantised(ParameterId id) const {
  return std::ranges::all_of(table_.parameters[id].parts,
                             [&](const StoredTensor& part) { return holds_codes(part.name); });
}

Quantised ParameterReader::read_quantised(ParameterId id) const {
  const Parameter& parameter = table_.parameters[id];
  Quantised whole = Quantised::empty(parameter.shape(), *table_.quantisation);
  int64_t row = 0;
  for (const auto& [name, rows, stack] : parameter.parts) {
    const Quantised part = read_codes(name);
    part_of(whole.codes, row, part.codes.sizes()).copy_(part.codes);
    part_of(whole.scales, row, part.scales.sizes()).copy_(part.scales);
    row += rows;
  }
  return whole;
}

Tensor ParameterReader::read(ParameterId id) const {
  const Parameter& parameter = table_.parameters[id];
  Tensor values = at::empty(parameter.shape(), at::kFloat);
  int64_t row = 0;
  for (const auto& [name, rows, stack] : parameter.parts) {
    const Tensor stored = holds_codes(name) ? read_codes(name).widened() : read_stored(name);
    const Tensor part = part_of(values, row, stored.sizes()).copy_(stored);
    if (!std::isfinite(part.sum().item<float>())) {
      throw InputError(place(name), " holds NaN or infinity");
    }
    row += rows;
  }
  for (const auto& [alias, of] : table_.aliases) {
    if (of != id || files_.find(alias) == nullptr) continue;
    if (!read_stored(alias).to(at::kFloat).equal(values)) {
      throw InputError(files_.file_of(alias).string(), ": ", alias, " differs from ",
                       parameter.parts[0].name, ", to which config.json ties it. Set ",
                       "tie_word_embeddings to false in policy.hf_config_overrides");
    }
  }
  return values;
}

void write_parameters(const ParameterTable& table, const std::filesystem::path& folder,
                      const std::string& stem, Precision precision,
                      const std::function<Tensor(ParameterId)>& values_of,
                      const TensorFiles* passengers) {
  std::vector<TensorInfo> infos;
  std::vector<std::pair<ParameterId, int64_t>> first_rows;
  for (ParameterId id = 0; id < table.parameters.size(); ++id) {
    const Parameter& parameter = table.parameters[id];
    const bool rounded = parameter.precision_under(precision) == Precision::kBfloat16;
    int64_t row = 0;
    for (const StoredTensor& part : parameter.parts) {
      infos.push_back({part.name, rounded ? "BF16" : "F32", parameter.shape_of(part)});
      first_rows.emplace_back(id, row);
      row += part.rows;
    }
  }
  if (passengers != nullptr) {
    for (const std::string& name : passengers->names()) {
      if (table.is_passenger(name)) infos.push_back(*passengers->find(name));
    }
  }
  Tensor current;
  write_tensor_files(folder, stem, infos, [&](size_t index) {
    const TensorInfo& info = infos[index];
    if (index < first_rows.size()) {
      const auto [id, row] = first_rows[index];
      current = part_of(values_of(id), row, info.shape).to(at::kCPU, scalar_type(info.dtype));
    } else {
      current = at::empty({info.byte_size()}, at::kByte);
      passengers->read(info.name, bytes_of(current));
    }
    return bytes_of(current);
  });
}

}  // namespace samestep
