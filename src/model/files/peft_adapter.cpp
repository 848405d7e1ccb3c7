#include "model/files/peft_adapter.h"

#include <ATen/ops/empty.h>

#include <optional>
#include <set>

#include "model/files/peft_config.h"

namespace samestep {
namespace {

constexpr const char* kA = ".lora_A.weight";
constexpr const char* kB = ".lora_B.weight";

const std::map<std::string, at::ScalarType>& float_types() {
  static const std::map<std::string, at::ScalarType> kTypes{
      {"F32", at::kFloat}, {"BF16", at::kBFloat16}, {"F16", at::kHalf}};
  return kTypes;
}

// PEFT wraps the experts' module once for each adapted stack, the first innermost. So a lone
// wrapper's tensors have the same names for either stack, and the settings tell which it is.
std::optional<std::string> prefix_in(const TensorFiles& files, const PeftConfig& config,
                                     const AdaptableModule& module, const std::string& path) {
  const auto has = [&](const std::string& prefix) { return files.find(prefix + kA) != nullptr; };
  std::string prefix = kPeftRoot + path;
  if (module.experts > 0) {
    prefix.erase(prefix.rfind('.'));
    if (has(prefix + ".base_layer")) {
      if (!path.ends_with(".down_proj")) prefix += ".base_layer";
    } else if (!config.lists_parameter(module.target())) {
      return std::nullopt;
    }
  }
  return has(prefix) ? std::optional(prefix) : std::nullopt;
}

}  // namespace

PeftAdapter::PeftAdapter(const std::filesystem::path& folder, const Architecture& model)
    : folder_(folder), files_(folder, kPeftStem) {
  const PeftConfig config(folder);
  for (const AdaptableModule& module : adaptable_modules(model)) {
    const std::string target = module.target();
    auto prefix = prefix_in(files_, config, module, target);
    if (!prefix) prefix = prefix_in(files_, config, module, module.path);
    if (!prefix) continue;
    const int64_t rank = config.rank_of(target);
    const int64_t ranks = rank * module.adapters();
    if (rank < 1) throw InputError((folder / kPeftConfig).string(), ": r must be positive");
    check_tensor(*prefix + kA, {ranks, model.table.parameters[module.id].columns});
    check_tensor(*prefix + kB, {module.rows.size / module.adapters(), ranks});
    shapes_.push_back({module, rank, config.alpha_of(target)});
    prefixes_[target] = *prefix;
  }
  refuse_other_tensors();
  if (shapes_.empty()) throw InputError(folder.string(), ": the adapter has no tensors");
}

void PeftAdapter::check_tensor(const std::string& name, const std::vector<int64_t>& shape) const {
  const TensorInfo* info = files_.find(name);
  if (info == nullptr) throw InputError(folder_.string(), ": tensor ", name, " is missing");
  const std::string place = concat(files_.file_of(name).string(), ": tensor ", name);
  if (info->shape != shape) {
    throw InputError(place, " has shape ", at::IntArrayRef(info->shape),
                     ", but its base model and ", "its r give ", at::IntArrayRef(shape), ". Check ",
                     kPeftConfig);
  }
  if (!float_types().contains(info->dtype))
    throw InputError(place, " is ", info->dtype, ". Supported: F32, BF16, F16");
}

void PeftAdapter::refuse_other_tensors() const {
  std::set<std::string> known;
  for (const auto& [target, prefix] : prefixes_) known.insert({prefix + kA, prefix + kB});
  for (const std::string& name : files_.names()) {
    if (known.contains(name)) continue;
    throw InputError(files_.file_of(name).string(), ": tensor ", name, " adapts no module that ",
                     "can be adapted. Embeddings, lm_head, routers and single experts cannot be. ",
                     "If its base model is right, merge the adapter with PEFT's ",
                     "merge_and_unload, and name the merged model");
  }
}

Tensor PeftAdapter::read_tensor(const std::string& name) const {
  const TensorInfo& info = *files_.find(name);
  const Tensor stored = at::empty(info.shape, float_types().at(info.dtype));
  files_.read(name, bytes_of(stored));
  if (!stored.isfinite().all().item<bool>())
    throw InputError(files_.file_of(name).string(), ": tensor ", name, " holds NaN or infinity");
  return stored.to(at::kFloat);
}

// PEFT keeps the experts' `b` as one matrix, whose columns go by rank and then by expert.
PeftAdapter::Factors PeftAdapter::read(const AdapterShape& shape) const {
  const std::string& prefix = prefixes_.at(shape.module.target());
  const Tensor b = read_tensor(prefix + kB).unflatten(1, {shape.rank, shape.module.adapters()});
  return {read_tensor(prefix + kA), b.permute({2, 0, 1}).reshape({-1, shape.rank})};
}

}  // namespace samestep
