#include "model/files/model_weights.h"

#include <algorithm>

namespace samestep {
namespace {

constexpr int64_t kMergedRows = 256;  // At a time, which bounds the FP64 copies.

}  // namespace

ModelWeights::ModelWeights(const Architecture& model, const ModelSource& source)
    : table_(model.table),
      reader_(table_.pretrained(), source.additions.masters.value_or(source.folder),
              source.additions.masters ? kMasterStem : kModelStem) {
  if (source.additions.adapter) adapter_.emplace(*source.additions.adapter, model);
}

void ModelWeights::read(ParameterId id, const Boxes& boxes, const Tensor& into) {
  const Parameter& parameter = table_.parameters[id];
  fill_boxes(boxes, into, [&](const Box& box, const Tensor& values) {
    if (parameter.role == Role::kAdapter) {
      const auto [rows, columns] = box;
      values.copy_(
          whole_factor(id).narrow(0, rows.begin, rows.size).narrow(1, columns.begin, columns.size));
      return;
    }
    reader_.read(id, {box}, values);
    if (!adapter_ || parameter.frozen) return;
    for (const AdapterShape& shape : adapter_->shapes()) {
      if (shape.module.id == id) merge(shape, box, values);
    }
  });
}

const PeftAdapter::Factors& ModelWeights::factors_of(const AdapterShape& shape) {
  if (latest_.first != &shape) latest_ = {&shape, adapter_->read(shape)};
  return latest_.second;
}

const Tensor& ModelWeights::whole_factor(ParameterId id) {
  for (const AdapterShape& shape : adapter_->shapes()) {
    for (const Adapter& adapter : table_.parameters[shape.module.id].all_adapters()) {
      if (adapter.rows != shape.module.rows) continue;
      if (adapter.a == id) return factors_of(shape).a;
      if (adapter.b == id) return factors_of(shape).b;
    }
  }
  throw InputError("The adapter's files changed while the model was being loaded");
}

// In FP64, so that the FP32 result hardly ever depends on how ranks have cut the weight.
void ModelWeights::merge(const AdapterShape& shape, const Box& box, const Tensor& into) {
  const AdaptableModule& module = shape.module;
  const Interval rows = box.rows.overlap(module.rows).shifted(-module.rows.begin);
  const int64_t each = module.rows.size / module.adapters();
  for (int64_t row = rows.begin; row < rows.end();) {
    const auto& [a, b] = factors_of(shape);
    const int64_t expert = row / each;
    const int64_t count = std::min({kMergedRows, rows.end() - row, (expert + 1) * each - row});
    const Tensor own_a =
        a.narrow(0, expert * shape.rank, shape.rank).narrow(1, box.columns.begin, box.columns.size);
    const Tensor part = into.narrow(0, module.rows.begin + row - box.rows.begin, count);
    part.copy_(part.to(at::kDouble)
                   .addmm_(b.narrow(0, row, count).to(at::kDouble), own_a.to(at::kDouble), 1,
                           shape.alpha / static_cast<double>(shape.rank)));
    row += count;
  }
}

}  // namespace samestep
