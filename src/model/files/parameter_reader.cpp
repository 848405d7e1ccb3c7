#include "model/files/parameter_reader.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/error.h"
#include "core/types.h"
#include "model/files/mxfp4.h"
#include "model/files/stored_order.h"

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
      if (holds_mxfp4(part)) {
        check_mxfp4(part, parameter.columns);
        known.insert({part.name + mxfp4::kCodes, part.name + mxfp4::kScales});
      } else if (table_.quantisation && parameter.is_product() && !part.is_transposed &&
                 holds_codes(part.name)) {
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

bool ParameterReader::holds_mxfp4(const StoredTensor& part) const {
  return table_.has_mxfp4 && part.is_transposed &&
         files_.find(part.name + mxfp4::kCodes) != nullptr;
}

void ParameterReader::check_mxfp4(const StoredTensor& part, int64_t columns) const {
  const std::string codes = part.name + mxfp4::kCodes;
  if (columns % mxfp4::kBlock != 0) {
    throw InputError(files_.place_of(codes), " is in blocks of ", mxfp4::kBlock,
                     ", but config.json gives it rows of ", columns);
  }
  std::vector<int64_t> shape{part.stack, part.rows / part.stack, columns / mxfp4::kBlock};
  const TensorInfo& scales = require(part.name + mxfp4::kScales, shape);
  shape.push_back(mxfp4::kBlock / 2);
  for (const TensorInfo* info : {&scales, &require(codes, shape)}) {
    if (info->dtype != "U8")
      throw InputError(files_.place_of(info->name), " is ", info->dtype, ", and MXFP4 needs U8");
  }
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
  for (const StoredTensor& stored : parameter.parts) {
    const Quantised part = read_codes(files_, *table_.quantisation, stored.name, {0, stored.rows});
    part_of(whole.codes, row, part.codes.sizes()).copy_(part.codes);
    part_of(whole.scales, row, part.scales.sizes()).copy_(part.scales);
    row += stored.rows;
  }
  return whole;
}

// Its rows are in the engine's order.
Tensor ParameterReader::read_matrix(const StoredTensor& part, int64_t index) const {
  if (holds_mxfp4(part))
    return from_stored_order(part,
                             mxfp4::read_matrix(files_, part.name, index).t().unsqueeze(0))[0];
  const std::vector<int64_t>& shape = files_.find(part.name)->shape;
  const int64_t rows = shape.size() == 3 ? shape[1] : 1;
  const Tensor stored = read_stored(files_, part.name, {{index * rows, rows}, {0, shape.back()}});
  return from_stored_order(part, stored.view({1, shape[1], -1}))[0];
}

void ParameterReader::read_part(const Parameter& parameter, const StoredTensor& part,
                                const Box& box, const Tensor& into) const {
  const auto [rows, columns] = box;
  if (part.is_transposed || part.is_interleaved || (parameter.is_vector() && part.stack > 0)) {
    const int64_t height = part.rows / part.stack;
    for (int64_t index = rows.begin / height; index * height < rows.end(); ++index) {
      const Interval own = rows.overlap({index * height, height});
      into.narrow(0, own.begin - rows.begin, own.size)
          .copy_(read_matrix(part, index)
                     .narrow(0, own.begin - index * height, own.size)
                     .narrow(1, columns.begin, columns.size));
    }
  } else if (holds_codes(part.name)) {
    const Tensor whole = read_codes(files_, *table_.quantisation, part.name, rows).widened();
    into.copy_(whole.narrow(1, columns.begin, columns.size));
  } else {
    into.copy_(read_stored(files_, part.name, box));
  }
  if (std::isfinite(into.sum().item<float>())) return;
  throw InputError(files_.place_of(holds_mxfp4(part) ? part.name + mxfp4::kScales : part.name),
                   " holds NaN or infinity");
}

void ParameterReader::read_box(ParameterId id, const Box& box, const Tensor& into) const {
  const Parameter& parameter = table_.parameters[id];
  for (Interval whole; const StoredTensor& part : parameter.parts) {
    whole = {whole.end(), part.rows};
    const Interval rows = whole.overlap(box.rows);
    if (rows.size == 0) continue;
    read_part(parameter, part, {rows.shifted(-whole.begin), box.columns},
              into.narrow(0, rows.begin - box.rows.begin, rows.size));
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
