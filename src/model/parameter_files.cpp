#include "model/parameter_files.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <cmath>
#include <map>
#include <set>

#include "core/error.h"

namespace samestep {
namespace {

const std::map<std::string, at::ScalarType>& float_types() {
  static const std::map<std::string, at::ScalarType> kTypes{
      {"F32", at::kFloat}, {"BF16", at::kBFloat16}, {"F16", at::kHalf}};
  return kTypes;
}

// The stored tensor of this shape that begins at a parameter's `row`.
at::Tensor part_of(const at::Tensor& values, const Parameter& parameter, int64_t row,
                   at::IntArrayRef shape) {
  const int64_t first = parameter.is_vector() ? row : row * parameter.columns;
  return values.view(-1).narrow(0, first, c10::multiply_integers(shape)).view(shape);
}

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace

ParameterReader::ParameterReader(const ParameterTable& table, const std::filesystem::path& folder,
                                 const std::string& stem)
    : table_(table), folder_(folder), files_(folder, stem) {
  std::set<std::string> known;
  for (const Parameter& parameter : table.parameters) {
    for (const StoredTensor& part : parameter.parts) {
      check_tensor(part.name, parameter.shape_of(part));
      known.insert(part.name);
    }
  }
  for (const auto& [name, id] : table.aliases) {
    if (files_.find(name) != nullptr) check_tensor(name, table.parameters[id].shape());
    known.insert(name);
  }
  for (const std::string& name : files_.names()) {
    // Old checkpoints saved RoPE's frequencies, which follow from the config.
    if (known.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    throw InputError(files_.file_of(name).string(), ": tensor ", name,
                     " has no place in the model that config.json describes");
  }
}

void ParameterReader::check_tensor(const std::string& name,
                                   const std::vector<int64_t>& shape) const {
  const TensorInfo* info = files_.find(name);
  if (info == nullptr) {
    throw InputError(folder_.string(), ": tensor ", name,
                     " is missing, and config.json calls for it");
  }
  const std::string place = concat(files_.file_of(name).string(), ": tensor ", name);
  if (info->shape != shape) {
    throw InputError(place, " has shape ", at::IntArrayRef(info->shape), ", but config.json gives ",
                     at::IntArrayRef(shape));
  }
  if (!float_types().contains(info->dtype)) {
    throw InputError(place, " is ", info->dtype, ". Supported: F32, BF16, F16");
  }
}

at::Tensor ParameterReader::read_stored(const std::string& name) const {
  const TensorInfo& info = *files_.find(name);
  at::Tensor stored = at::empty(info.shape, float_types().at(info.dtype));
  files_.read(name, bytes_of(stored));
  return stored;
}

at::Tensor ParameterReader::read(ParameterId id) const {
  const Parameter& parameter = table_.parameters[id];
  at::Tensor values = at::empty(parameter.shape(), at::kFloat);
  int64_t row = 0;
  for (const auto& [name, rows, stack] : parameter.parts) {
    const at::Tensor stored = read_stored(name);
    const at::Tensor part = part_of(values, parameter, row, stored.sizes()).copy_(stored);
    if (!std::isfinite(part.sum().item<float>())) {
      throw InputError(files_.file_of(name).string(), ": tensor ", name, " holds NaN or infinity");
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
                      const std::function<at::Tensor(ParameterId)>& values_of) {
  const std::string dtype = precision == Precision::kBfloat16 ? "BF16" : "F32";
  std::vector<TensorInfo> infos;
  std::vector<std::pair<ParameterId, int64_t>> first_rows;
  for (ParameterId id = 0; id < table.parameters.size(); ++id) {
    int64_t row = 0;
    for (const StoredTensor& part : table.parameters[id].parts) {
      infos.push_back({part.name, dtype, table.parameters[id].shape_of(part)});
      first_rows.emplace_back(id, row);
      row += part.rows;
    }
  }
  at::Tensor current;
  write_tensor_files(folder, stem, infos, [&](size_t index) {
    const auto [id, row] = first_rows[index];
    current = part_of(values_of(id), table.parameters[id], row, infos[index].shape)
                  .to(at::kCPU, float_types().at(dtype));
    return bytes_of(current);
  });
}

}  // namespace samestep
