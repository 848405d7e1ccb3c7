#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "model/families/parts.h"

// What the families with Llama's layout and tensor names share.
namespace samestep {

// Those that `transformer` reads, as in Family.
constexpr const char* kTransformerSettings =
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim hidden_act rms_norm_eps tie_word_embeddings attention_dropout "
    "max_position_embeddings original_max_position_embeddings rope_theta rope_scaling "
    "rope_parameters partial_rotary_factor rope_interleaved layer_types use_sliding_window";
// Qwen has no window unless use_sliding_window is set, and that is refused.
constexpr const char* kQwenWindowSettings = " sliding_window max_window_layers";

// Adds what follows a decoder layer's attention. `prefix` is such as "model.layers.3.".
using AddFeedForward =
    std::function<LayerPtr(Architecture& model, const std::string& prefix, int64_t layer)>;

AddFeedForward swiglu(const JsonFields& config, bool bias = false);

// Every layer's attention gets the config's RoPE. A family with experts gives their shape.
Architecture transformer(const JsonFields& config, AttentionOptions attention,
                         const AddFeedForward& add_feed_forward, const ExpertShape& experts = {});

}  // namespace samestep
