#include "model/batch.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <cmath>

namespace samestep {
namespace {

// A position's cosines, then its sines. It is scalar, so a row cannot depend on its neighbours.
void write_rope_row(std::span<const float> frequencies, int64_t position, float* row) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double angle = static_cast<float>(position) * frequencies[i];
    row[i] = static_cast<float>(std::cos(angle));
    row[frequencies.size() + i] = static_cast<float>(std::sin(angle));
  }
}

}  // namespace

int64_t rope_values_per_row(const Architecture& architecture) {
  int64_t values = 0;
  for (const std::vector<float>& rope : architecture.ropes) values += 2 * std::ssize(rope);
  return values;
}

Tensor flat_rope_tables(const Architecture& architecture, const BatchLayout& layout) {
  Tensor flat = at::empty({layout.rows() * rope_values_per_row(architecture)}, at::kFloat);
  float* table = flat.data_ptr<float>();
  for (const std::vector<float>& rope : architecture.ropes) {
    const int64_t width = 2 * std::ssize(rope);
    for (const Segment& segment : layout.attention.segments) {
      for (int64_t i = 0; i < segment.rows; ++i)
        write_rope_row(rope, segment.position + i, table + (segment.row + i) * width);
    }
    table += layout.rows() * width;
  }
  return flat;
}

std::vector<Tensor> split_rope_tables(const Architecture& architecture, const Tensor& flat,
                                      int64_t rows) {
  std::vector<Tensor> tables;
  int64_t used = 0;
  for (const std::vector<float>& rope : architecture.ropes) {
    const int64_t width = 2 * std::ssize(rope);
    tables.push_back(flat.narrow(0, used, rows * width).view({rows, width}));
    used += rows * width;
  }
  return tables;
}

Batch upload_batch(const Model& model, const BatchLayout& layout) {
  const Backend& ops = model.backend();
  const Architecture& architecture = model.architecture();
  const Place& place = model.mesh().place;
  const auto upload_if = [&](bool is_read, const Tensor& host) {
    return is_read ? ops.upload(host) : Tensor();
  };
  const Tensor rope =
      upload_if(!architecture.ropes.empty(), flat_rope_tables(architecture, layout));
  return {layout.rows(),
          upload_if(place.is_first_stage(), at::tensor(layout.tokens)),
          upload_if(place.is_last_stage(), at::tensor(layout.head_rows)),
          split_rope_tables(architecture, rope, layout.rows()),
          std::make_shared<HostLayoutOps>(ops, layout.attention, layout.recurrence),
          layout.padded_rows};
}

}  // namespace samestep
