#include "core/json_fields.h"
#include "model/families/transformer.h"

// Mistral and Ministral: Llama, with a sliding window in every layer or in those that are listed.
namespace samestep {
namespace {

Architecture mistral_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  // Mistral 3 is a shell around a text model, which may be of another type.
  config.choose<bool>("model_type", {{"mistral", true}, {"ministral", true}, {"mistral3", true}});
  const AttentionShape shape = read_attention(config);
  const TextNames names = find_text_names(has_tensor);
  Architecture model =
      build(config, {.add_mixer = windowed_attention(config, {shape, 0}, kNeverFull),
                     .add_feed_forward = swiglu(config),
                     .ropes = {read_rope(config, shape.head_dim)},
                     .root = names.root,
                     .head = names.head});
  model.table.passenger_prefixes = names.passengers;
  return model;
}

}  // namespace

Family mistral_family() {
  return {
      mistral_architecture, concat(kTransformerSettings, " sliding_window"),
      R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})"};
}

}  // namespace samestep
