#include "model/files/parameter_reader.h"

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

Tensor read_stored(const TensorFiles& files, const std::string& name, const Box& box) {
  const auto [rows, taken] = box;
  const std::vector<int64_t>& shape = files.find(name)->shape;
  const int64_t columns = shape.size() == 1 ? 1 : shape.back();
  Tensor stored = at::empty({rows.size, taken.size}, scalar_type(files.find(name)->dtype));
  const int64_t runs = taken.size == columns ? 1 : rows.size;
  const size_t run_bytes = stored.nbytes() / runs;
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t first = (rows.begin + run) * columns + taken.begin;
    files.read(name, first * stored.element_size(),
               bytes_of(stored).subspan(run * run_bytes, run_bytes));
  }
  return stored;
}

Quantised read_codes(const TensorFiles& files, WeightFormat format, const std::string& name,
                     Interval rows) {
  const std::vector<int64_t>& shape = files.find(name)->shape;
  const Tensor codes = read_stored(files, name, {rows, {0, shape.back()}});
  if (codes.view(at::kByte).bitwise_and(0x7f).max().item<int>() == 0x7f) {
    throw InputError(files.place_of(name), " holds NaN");
  }
  const Tensor stored = read_stored_tensor(files, name + kScaleSuffix);
  const Tensor scales = stored.to(at::kFloat);
  if (!scales.isfinite().all().item<bool>()) {
    throw InputError(files.place_of(name + kScaleSuffix), " holds NaN or infinity");
  }
  const Tensor by_row = format == WeightFormat::kMxFp8
                            ? stored.view(at::kByte)
                            : scales.repeat_interleave(scale_block(format).outputs, -2)
                                  .narrow(-2, 0, shape.end()[-2]);
  return {format, codes, by_row.flatten(0, -2).narrow(0, rows.begin, rows.size)};
}

bool is_widened(const ParameterTable& table, const TensorFiles& files, const std::string& name) {
  const TensorInfo& info = *files.find(name);
  return table.quantisation && info.dtype == kCodeType && info.shape.size() >= 2;
}

}  // namespace

ParameterReader::ParameterReader(ParameterTable table, const std::filesystem::path& folder,
                                 const std::string& stem)
    : table_(std::move(table)), folder_(folder), files_(folder, stem) {
  std::set<std::string> known;
  for (const Parameter& parameter : table_.parameters) {
    for (const StoredTensor& part : parameter.parts) {
      known.insert(part.name);
      if (table_.quantisation && parameter.is_product() && holds_codes(part.name)) {
        check_scales(part.name, require(part.name, parameter.shape_of(part)).shape);
        known.insert(part.name + kScaleSuffix);
      } else {
        check_values(part.name, parameter.shape_of(part));
      }
    }
  }
  for (const auto& [name, id] : table_.aliases) {
    if (files_.find(name) != nullptr) check_values(name, table_.parameters[id].shape());
    known.insert(name);
  }
  for (const std::string& name : files_.names()) {
    // Old checkpoints saved RoPE's frequencies, which follow from the config.
    if (known.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    if (table_.is_passenger(name)) {
      if (is_widened(table_, files_, name)) check_scales(name, files_.find(name)->shape);
      continue;
    }
    throw InputError(files_.place_of(name),
                     " has no place in the model that config.json describes");
  }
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
    throw InputError(files_.place_of(name), " has shape ", at::IntArrayRef(info->shape),
                     ", but config.json gives ", at::IntArrayRef(shape));
  }
  return *info;
}

void ParameterReader::check_values(const std::string& name,
                                   const std::vector<int64_t>& shape) const {
  const TensorInfo& info = require(name, shape);
  if (info.is_float()) return;
  throw InputError(files_.place_of(name), " is ", info.dtype, ". Supported: F32, BF16, F16, and ",
                   kCodeType, " for the matrices of a model with a quantization_config");
}

void ParameterReader::check_scales(const std::string& name, std::vector<int64_t> shape) const {
  const ScaleBlock block = scale_block(*table_.quantisation);
  shape.end()[-2] = ceil_div(shape.end()[-2], block.outputs);
  shape.back() = ceil_div(shape.back(), block.inputs);
  const TensorInfo& info = require(name + kScaleSuffix, shape);
  const bool mx = table_.quantisation == WeightFormat::kMxFp8;
  if (is_exponent(info.dtype) || (info.is_float() && !mx)) return;
  throw InputError(files_.place_of(info.name), " is ", info.dtype,
                   ". Supported: ", mx ? "" : "F32, BF16, F16, ", "F8_E8M0, U8");
}

Tensor read_stored_tensor(const TensorFiles& files, const std::string& name) {
  const TensorInfo& info = *files.find(name);
  Tensor stored = at::empty(info.shape, scalar_type(info.dtype));
  files.read(name, bytes_of(stored));
  return stored;
}

std::vector<TensorInfo> exported_passengers(const ParameterTable& table, const TensorFiles& files) {
  std::vector<TensorInfo> infos;
  for (const std::string& name : files.names()) {
    if (!table.is_passenger(name) || (table.quantisation && name.ends_with(kScaleSuffix))) continue;
    TensorInfo& info = infos.emplace_back(*files.find(name));
    if (is_widened(table, files, name)) info.dtype = "BF16";
  }
  return infos;
}

Tensor read_passenger(const ParameterTable& table, const TensorFiles& files,
                      const std::string& name) {
  const TensorInfo& info = *files.find(name);
  if (is_widened(table, files, name)) {
    const int64_t rows = c10::multiply_integers(info.shape) / info.shape.back();
    return read_codes(files, *table.quantisation, name, {0, rows}).widened().to(at::kBFloat16);
  }
  Tensor bytes = at::empty({info.byte_size()}, at::kByte);
  files.read(name, bytes_of(bytes));
  return bytes;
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
    const Quantised part = read_codes(files_, *table_.quantisation, name, {0, rows});
    part_of(whole.codes, row, part.codes.sizes()).copy_(part.codes);
    part_of(whole.scales, row, part.scales.sizes()).copy_(part.scales);
    row += rows;
  }
  return whole;
}

void ParameterReader::read_box(ParameterId id, const Box& box, const Tensor& into) const {
  const Parameter& parameter = table_.parameters[id];
  int64_t first = 0;
  for (const auto& [name, size, stack] : parameter.parts) {
    const Interval whole{std::exchange(first, first + size), size};
    const Interval rows = whole.overlap(box.rows);
    if (rows.size == 0) continue;
    const Tensor part = into.narrow(0, rows.begin - box.rows.begin, rows.size);
    const Box own{rows.shifted(-whole.begin), box.columns};
    part.copy_(holds_codes(name) ? read_codes(files_, *table_.quantisation, name, own.rows)
                                       .widened()
                                       .narrow(1, own.columns.begin, own.columns.size)
                                 : read_stored(files_, name, own));
    if (!std::isfinite(part.sum().item<float>()))
      throw InputError(files_.place_of(name), " holds NaN or infinity");
  }
  for (const auto& [alias, of] : table_.aliases) {
    if (of != id || files_.find(alias) == nullptr) continue;
    if (!read_stored(files_, alias, box).to(at::kFloat).equal(into)) {
      throw InputError(files_.file_of(alias).string(), ": ", alias, " differs from ",
                       parameter.parts[0].name, ", to which config.json ties it. Set ",
                       "tie_word_embeddings to false in policy.hf_config_overrides");
    }
  }
}

void fill_boxes(const Boxes& boxes, const Tensor& into, const FillBox& fill) {
  const Tensor staged = into.is_cpu() ? into : at::empty(into.sizes(), at::kFloat);
  int64_t used = 0;
  for (const Box& box : coalesced(boxes)) {
    fill(box,
         staged.view(-1).narrow(0, used, box.values()).view({box.rows.size, box.columns.size}));
    used += box.values();
  }
  if (!into.is_cpu()) into.copy_(staged);
}

void ParameterReader::read(ParameterId id, const Boxes& boxes, const Tensor& into) const {
  fill_boxes(boxes, into, [&](const Box& box, const Tensor& values) { read_box(id, box, values); });
}

Tensor ParameterReader::read_rows(ParameterId id, Interval rows) const {
  const Box box = table_.parameters[id].box_of(rows);
  Tensor values = at::empty({rows.size, box.columns.size}, at::kFloat);
  read_box(id, box, values);
  return values;
}

}  // namespace samestep
