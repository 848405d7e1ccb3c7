#include "model/shard.h"

#include "model/layout_rules.h"

namespace samestep {
namespace {

Boxes share_of(const Boxes& slice, int64_t index, int64_t sharers) {
  Boxes share;
  for (const auto& [rows, columns] : slice) share.push_back({rows.part(index, sharers), columns});
  return share;
}

void cut_into_segments(const Band& inputs, const Place& place, Slice& slice) {
  slice.segments = place.layout.segments_per_rank();
  if (slice.segments == 1) return;
  const Interval rows = slice.boxes[0].rows;
  slice.boxes.clear();
  for (int64_t i = 0; i < slice.segments; ++i) {
    const int64_t index = place.tensor_rank() * slice.segments + i;
    slice.boxes.push_back({rows, inputs.part(index, place.layout.segments)});
  }
}

Slice slice_of(const Parameter& parameter, const Place& place) {
  const auto& [row_bands, column_band, experts] = parameter.sharding;
  const auto own_part = [&, of_experts = experts > 0](const Band& band) {
    return of_experts ? band.part(place.expert_tensor_rank(), place.layout.expert_tensor)
                      : band.part(place.tensor_rank(), place.layout.tensor);
  };
  const auto [all_rows, all_columns] = parameter.box();
  const Interval columns = column_band ? own_part(*column_band) : all_columns;
  const Interval matrices =
      experts > 0 ? expert_ids(experts, place).times(parameter.stack / experts) : Interval{0, 1};
  const int64_t height = experts > 0 ? all_rows.size / parameter.stack : all_rows.size;

  Slice slice{{}, parameter.shape()};
  if (row_bands.empty()) slice.boxes = {{matrices.times(height), columns}};
  for (int64_t matrix = matrices.begin; matrix < matrices.end(); ++matrix) {
    for (int64_t row = matrix * height; const Band& band : row_bands)
      slice.boxes.push_back(
          {own_part(band).shifted(std::exchange(row, row + band.size())), columns});
  }
  const int64_t own_height = slice.rows_within(all_rows) / matrices.size;
  if (experts > 0) {
    // Whole experts make one box, so that their owners have whole experts too.
    if (own_height == height) slice.boxes = coalesced(slice.boxes);
    slice.shape = {matrices.size, own_height, columns.size};
  } else {
    slice.shape[0] = own_height;
    if (column_band) slice.shape[1] = columns.size;
    if (column_band) cut_into_segments(*column_band, place, slice);
  }
  return slice;
}

// `a` splits as the weight's inputs do, and `b` as its outputs. So a rank's term needs no exchange.
void cut_adapter(const ParameterTable& table, const Adapter& adapter, const Slice& base,
                 const Place& place, std::vector<Slice>& slices) {
  const int64_t rank = table.parameters[adapter.b].columns;
  const Interval inputs = base.boxes[0].columns;
  Slice& a = slices[adapter.a] = {{}, {rank, base.shape.back()}, base.segments};
  for (const Box& box : std::span(base.boxes).first(base.segments))
    a.boxes.push_back({{0, rank}, box.columns});
  Slice& b = slices[adapter.b] = {{}, {base.rows_within(adapter.rows), rank}};
  if (const int64_t all = table.parameters[adapter.a].stack; all > 0) {
    const Interval experts = expert_ids(all, place);
    a = {{{experts.times(rank), inputs}}, {experts.size, rank, inputs.size}};
    b.shape = {base.shape[0], base.shape[1], rank};
  }
  for (const Box& box : std::span(base.boxes).first(base.boxes.size() / base.segments)) {
    const Interval rows = box.rows.overlap(adapter.rows);
    if (rows.size > 0) b.boxes.push_back({rows.shifted(-adapter.rows.begin), {0, rank}});
  }
}

}  // namespace

Interval expert_ids(int64_t experts, const Place& place) {
  return Interval{0, experts}.part(place.expert_rank(), place.layout.expert);
}

ExpertShape held_experts(ExpertShape shape, const Place& place) {
  shape.experts = expert_ids(shape.experts, place).size;
  shape.width =
      Interval{0, shape.width}.part(place.expert_tensor_rank(), place.layout.expert_tensor).size;
  return shape;
}

int64_t Slice::rows_within(Interval rows) const {
  int64_t count = 0;
  for (const Box& box : boxes) count += box.rows.overlap(rows).size;
  return count / segments;
}

Shard::Shard(const Architecture& model, const Place& place)
    : slices(model.table.parameters.size()),
      blocks(layers_of(model, place).times(model.blocks_per_layer)),
      vocab(Band{model.vocab}.part(place.tensor_rank(), place.layout.tensor)) {
  const auto hold = [&](ParameterId id) {
    const Parameter& parameter = model.table.parameters[id];
    slices[id] = slice_of(parameter, place);
    units.back().push_back(id);
    for (const Adapter& adapter : parameter.all_adapters()) {
      cut_adapter(model.table, adapter, slices[id], place, slices);
      units.back().insert(units.back().end(), {adapter.a, adapter.b});
    }
  };
  const auto hold_block = [&](const Block& block) {
    for (int64_t id = block.parameters.begin; id < block.parameters.end(); ++id) hold(id);
  };
  units.emplace_back();
  if (place.is_first_stage()) hold(model.embedding);
  if (place.is_first_stage() && model.prologue) hold_block(*model.prologue);
  for (const Block& block : std::span(model.blocks).subspan(blocks.begin, blocks.size)) {
    units.emplace_back();
    hold_block(block);
  }
  units.emplace_back();
  if (!place.is_last_stage()) return;
  hold(model.final_norm);
  hold(model.head);
}

std::vector<Placement> placements_of(const Architecture& model, const Layout& layout,
                                     int64_t ranks) {
  std::vector<Placement> placements(model.table.parameters.size());
  for (int64_t rank = 0; rank < ranks; ++rank) {
    Shard shard(model, {layout, ranks, rank});
    for (ParameterId id = 0; id < placements.size(); ++id) {
      const bool moves = !model.table.parameters[id].frozen;
      placements[id].push_back(moves ? std::move(shard.slices[id].boxes) : Boxes());
    }
  }
  return placements;
}

Axis sharers_of(const Parameter& parameter, const Place& place) {
  return parameter.is_product() ? place.copies(parameter.is_of_experts()).in_domain : Axis{};
}

Placement shares_among(const Boxes& slice, int64_t sharers) {
  Placement shares;
  for (int64_t i = 0; i < sharers; ++i) shares.push_back(share_of(slice, i, sharers));
  return shares;
}

std::vector<Placement> shares_of(const Architecture& model, const Layout& layout,
                                 std::vector<Placement> held) {
  for (ParameterId id = 0; id < held.size(); ++id) {
    const Axis sharers = sharers_of(model.table.parameters[id], {layout, std::ssize(held[id])});
    for (int64_t rank = 0; Boxes& boxes : held[id])
      boxes = share_of(boxes, sharers.index_of(rank++), sharers.size);
  }
  return held;
}

}  // namespace samestep
