#include "model/layout_rules.h"

namespace samestep {
namespace {

// The stages whose layers the recipe leaves to us, and those layers.
struct Middle {
  Interval stages;
  Interval layers;
};

Middle middle_of(const Architecture& model, const Layout& layout) {
  const int64_t first = layout.first_stage_layers.value_or(0);
  const int64_t last = layout.last_stage_layers.value_or(0);
  const int64_t skipped = layout.first_stage_layers ? 1 : 0;
  return {{skipped, layout.pipeline - skipped - (layout.last_stage_layers ? 1 : 0)},
          {first, model.layers() - first - last}};
}

void check_ranks(const Place& place, const LayoutCheck& check) {
  const Layout& layout = place.layout;
  if (place.ranks % (layout.tensor * layout.pipeline) != 0) {
    check.refuse("tensor", layout.tensor, "with ", layout.pipeline,
                 " pipeline stages that does not divide the ", place.ranks, " ranks");
  }
  if (place.stage_ranks() % place.replica_ranks() != 0) {
    check.refuse("context", layout.context, "with ", layout.tensor,
                 " tensor ranks that does not divide the ", place.stage_ranks(),
                 " ranks of a stage");
  }
  if (layout.tensor % layout.expert_tensor != 0)
    check.refuse("expert_tensor", layout.expert_tensor, "must divide tensor_parallel_size");
  if (place.stage_ranks() % (layout.expert * layout.expert_tensor) != 0 ||
      layout.expert % layout.ranks_per_domain != 0) {
    check.refuse("expert", layout.expert, "such groups, in domains of ", layout.ranks_per_domain,
                 ", do not fill the ", place.stage_ranks(), " ranks of a stage");
  }
}

void check_stages(const Architecture& model, const LayoutCheck& check) {
  const Layout& layout = check.layout;
  const auto [stages, layers] = middle_of(model, layout);
  if (stages.size == 0 ? layers.size == 0 : stages.size > 0 && layers.size >= stages.size) return;
  const bool stated = layout.first_stage_layers || layout.last_stage_layers;
  check.refuse("pipeline", layout.pipeline, "the model has ", model.layers(), " layers",
               stated ? concat(". The num_layers_in_first_pipeline_stage and last leave ",
                               layers.size, " of them for ", stages.size, " other stages")
                      : ", and a stage needs one");
}

}  // namespace

void check_layout(const Architecture& model, const Place& place, const std::string& section) {
  const LayoutCheck check{place.layout, section};
  check_ranks(place, check);
  check_stages(model, check);
  for (const Block& block : model.blocks) block.layer->check_layout(check);
  check.require_width(model.vocab);
  if (model.routed.empty() && place.layout.expert > 1)
    check.refuse("expert", place.layout.expert, "the model has no experts");
}

Interval layers_of(const Architecture& model, const Place& place) {
  const auto [stages, layers] = middle_of(model, place.layout);
  if (place.stage() < stages.begin) return {0, layers.begin};
  if (place.stage() >= stages.end()) return {layers.end(), model.layers() - layers.end()};
  return layers.part(place.stage() - stages.begin, stages.size);
}

}  // namespace samestep
