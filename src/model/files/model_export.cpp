#include "model/files/model_export.h"

#include <ATen/ops/empty.h>

#include <set>

#include "model/files/model_folder.h"
#include "model/files/model_weights.h"
#include "model/files/parameter_files.h"

namespace samestep {
namespace {

class KeptShare {
 public:
  void add(const Tensor& base, const Tensor& merged, at::ScalarType type) {
    const auto rounded = [&](const Tensor& values) { return values.to(type).to(at::kFloat); };
    const Tensor exact = merged.sub(base);
    kept_ += rounded(merged).sub(rounded(base)).mul_(exact).sum().item<double>();
    whole_ += exact.mul(exact).sum().item<double>();
  }

  std::optional<double> share() const {
    return whole_ > 0 ? std::optional(kept_ / whole_) : std::nullopt;
  }

 private:
  double kept_ = 0;
  double whole_ = 0;
};

}  // namespace

std::optional<double> export_model(const ModelSource& source, const std::filesystem::path& target,
                                   Precision precision, const Tokens& stop_ids,
                                   const Heartbeat& heartbeat) {
  const ModelFolder folder(source, "{}", std::nullopt, Loading::kMerged);
  const ParameterTable& table = folder.architecture()->table;
  ModelWeights weights(*folder.architecture(), folder.source());
  std::set<ParameterId> adapted;
  for (const AdapterShape& shape : folder.named_adapters()) adapted.insert(shape.module.id);

  const ParameterFiles files(table, /*ranks=*/1, /*rank=*/0);
  KeptShare kept;
  const auto values_of = [&](ParameterId id, Interval rows) {
    heartbeat(static_cast<int64_t>(id), std::ssize(table.parameters));
    const Box box = table.parameters[id].box_of(rows);
    Tensor values = at::empty({rows.size, box.columns.size}, at::kFloat);
    weights.read(id, {box}, values);
    if (adapted.contains(id))
      kept.add(weights.unadapted().read_rows(id, rows), values, files.type_of(id, precision));
    return values;
  };
  const TensorFiles passengers(folder.path(), kModelStem);
  files.write(target, kModelStem, precision, values_of, &passengers);
  folder.write_configs(target, precision, stop_ids);
  return kept.share();
}

}  // namespace samestep
