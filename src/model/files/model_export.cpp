#include "model/files/model_export.h"

#include <ATen/ops/empty.h>

#include <set>

#include "model/files/model_folder.h"
#include "model/files/model_weights.h"
#include "model/files/parameter_writer.h"

namespace samestep {

std::optional<double> export_model(const ModelSource& source, const std::filesystem::path& target,
                                   Precision precision, const Tokens& stop_ids,
                                   const Heartbeat& heartbeat) {
  const ModelFolder folder(source, "{}", std::nullopt, Loading::kMerged);
  const ParameterTable& table = folder.architecture()->table;
  ModelWeights weights(*folder.architecture(), folder.source());
  std::set<ParameterId> adapted;
  for (const AdapterShape& shape : folder.named_adapters()) adapted.insert(shape.module.id);

  const ParameterFiles files(table, /*ranks=*/1, /*rank=*/0);
  double kept = 0;   // The dot product of the written change and the exact one.
  double whole = 0;  // The exact change's, with itself.
  const auto values_of = [&](ParameterId id, Interval rows) {
    heartbeat(static_cast<int64_t>(id), std::ssize(table.parameters));
    const Box box = table.parameters[id].box_of(rows);
    Tensor values = at::empty({rows.size, box.columns.size}, at::kFloat);
    weights.read(id, {box}, values);
    if (!adapted.contains(id)) return values;
    const auto rounded = [&](const Tensor& x) {
      return x.to(files.type_of(id, precision)).to(at::kFloat);
    };
    const Tensor base = weights.unadapted().read_rows(id, rows);
    const Tensor exact = values.sub(base);
    kept += rounded(values).sub(rounded(base)).mul_(exact).sum().item<double>();
    whole += exact.mul(exact).sum().item<double>();
    return values;
  };
  const TensorFiles passengers(folder.path(), kModelStem);
  files.write(target, kModelStem, precision, values_of, &passengers);
  folder.write_configs(target, precision, stop_ids);
  return whole > 0 ? std::optional(kept / whole) : std::nullopt;
}

}  // namespace samestep
