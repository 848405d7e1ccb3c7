#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "model/families/parts.h"
#include "model/families/rope.h"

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

constexpr const char* kFullAttention = "full_attention";

// Each layer's type: full attention, or `other`. Unless the config lists them, every `interval`-th
// is full.
std::vector<std::string> read_layer_types(const JsonFields& config, const std::string& other,
                                          int64_t interval);
void require_full_attention(const JsonFields& config);

// Adds half of a decoder layer. `prefix` is such as "model.layers.3.".
using AddLayer =
    std::function<LayerPtr(Architecture& model, const std::string& prefix, int64_t layer)>;

// Attention that has the config's sliding window in the layers of that type, as read_layer_types
// gives them. Those take the last of the model's RoPEs.
AddLayer windowed_attention(const JsonFields& config, const AttentionOptions& options,
                            int64_t interval);
constexpr int64_t kNeverFull = kCountLimit + 1;

// For a family whose config class would supply a scaled RoPE, which an export could not spell.
void require_rope_section(const JsonFields& config);

AddLayer swiglu(const JsonFields& config, bool bias = false);

// Where the text model is in a checkpoint that may have LLaVA's layout, and what lies beside it.
struct TextNames {
  std::string root = "model.";
  std::string head = "lm_head.weight";
  std::vector<std::string> passengers = {"vision_tower.", "multi_modal_projector.",
                                         "model.vision_tower.", "model.multi_modal_projector."};
};
TextNames find_text_names(const HasTensor& has_tensor);

// How a family fills Llama's layout.
struct DecoderStack {
  AddLayer add_mixer = {};  // Attention, or what takes its place.
  AddLayer add_feed_forward = {};
  ExpertShape experts = {};
  std::vector<Rope> ropes = {};
  std::string root = "model.";
  std::string head = "lm_head.weight";
  Activation activation = Activation::kSwiGlu;  // A config that names another is refused.
  float norm_offset = 0;
  BlockNorms mixer_norms = {"input_layernorm"};
  BlockNorms feed_forward_norms = {"post_attention_layernorm"};
  // Called after each layer's two blocks. It may add more, but as many for every layer.
  std::function<void(Architecture& model, const std::string& prefix)> finish_layer = {};
};

Architecture build(const JsonFields& config, const DecoderStack& stack);

// The usual case, where every layer has this attention and the config's RoPE.
Architecture transformer(const JsonFields& config, AttentionOptions attention,
                         const AddLayer& add_feed_forward, const ExpertShape& experts = {});

}  // namespace samestep
