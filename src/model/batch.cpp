#include "model/batch.h"

#include <ATen/ops/tensor.h>

#include "model/context_parallel.h"

namespace samestep {
namespace {

Batch upload_rows(const Model& model, const BatchLayout& layout, Interval rows) {
  const Backend& ops = model.backend();
  const Place& place = model.mesh().place;
  const auto upload_if = [&](bool is_read, const std::vector<int64_t>& all) {
    return is_read ? ops.upload(at::tensor(all).narrow(0, rows.begin, rows.size)) : Tensor();
  };
  std::vector<int64_t> head_rows;
  for (const int64_t row : layout.head_rows) {
    if (rows.contains(row)) head_rows.push_back(row - rows.begin);
  }
  const Tensor positions =
      upload_if(!model.rope_frequencies().empty(), layout.attention.positions());
  return {
      rows.size, upload_if(place.is_first_stage(), layout.tokens),
      place.is_last_stage() ? ops.upload(at::tensor(head_rows)) : Tensor(),
      rope_tables(model, positions),
      std::make_shared<HostLayoutOps>(ops, layout.attention, layout.windowed(), layout.recurrence)};
}

}  // namespace

std::vector<Tensor> rope_tables(const Model& model, const Tensor& positions) {
  std::vector<Tensor> tables;
  for (const Rope& rope : model.architecture().ropes) {
    const Tensor& frequencies = model.rope_frequencies()[tables.size()];
    tables.push_back(scaled(model.backend().rope_table(positions, frequencies), rope.scale));
  }
  return tables;
}

Interval context_rows(const Place& place, int64_t rows) {
  return Interval{0, rows}.block(place.context_rank(), place.layout.context);
}

int64_t residual_rows(const Place& place, int64_t rows) {
  const Interval own = context_rows(place, rows);
  const Layout& layout = place.layout;
  return (layout.sequence_parallel ? own.block(place.tensor_rank(), layout.tensor) : own).size;
}

int64_t agree_on_rows(const Model& model, int64_t own) {
  return model.dispatcher() != nullptr ? model.dispatcher()->agree_on_rows(own) : own;
}

Batch upload_batch(const Model& model, const BatchLayout& layout) {
  Batch batch = upload_rows(model, layout, {0, layout.rows()});
  batch.padded_rows = agree_on_rows(model, batch.rows);
  return batch;
}

Batch upload_own_rows(const Model& model, const BatchLayout& layout) {
  const Mesh& mesh = model.mesh();
  Batch batch = upload_rows(model, layout, context_rows(mesh.place, layout.rows()));
  batch.padded_rows = ceil_div(std::max(layout.padded_rows, layout.rows()), mesh.context.size());
  batch.splits_residual = mesh.place.layout.sequence_parallel && mesh.tensor.size() > 1;
  if (mesh.context.size() > 1)
    batch.sequences = std::make_shared<ContextParallelOps>(model.backend(), mesh.context, layout);
  return batch;
}

}  // namespace samestep
