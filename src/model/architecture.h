#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "core/error.h"
#include "core/types.h"
#include "kernels/arguments.h"
#include "kernels/attention_layout.h"
#include "model/parameter_table.h"

// A model as plain data. A family's file builds one from config.json, and Model runs it.
namespace samestep {

struct Projection {
  ParameterId weight = 0;
  std::optional<ParameterId> bias;
};

struct HeadNorms {
  ParameterId queries = 0;
  ParameterId keys = 0;
};

struct AttentionMixer {
  Projection qkv;
  std::optional<HeadNorms> head_norms;
  Projection out;
  int64_t kv_layer = 0;  // Its place in the cache.
};

struct SwiGluMixer {
  Projection gate_up;
  Projection down;
};

struct ExpertMixer {
  Projection router;
  Routing routing;
  ParameterId gate_up = 0;
  ParameterId down = 0;
};

using Mixer = std::variant<AttentionMixer, SwiGluMixer, ExpertMixer>;

// x + mixer(norm(x)). A transformer layer is two of these.
struct Block {
  ParameterId norm = 0;
  Mixer mixer;
};

struct Architecture {
  ParameterTable table;
  ParameterId embedding = 0;
  std::vector<Block> blocks;
  ParameterId final_norm = 0;
  ParameterId head = 0;  // The embedding itself, if they are tied.

  int64_t vocab = 0;
  int64_t max_positions = 0;
  float norm_eps = 0;
  AttentionShape attention;
  int64_t kv_layers = 0;
  std::vector<float> rope_frequencies;
  float embedding_scale = 1;
  float branch_scale = 1;  // Of each mixer's output.
  float logit_scale = 1;
};

// Kernels trust their ids, so those from outside pass through here. `what` names their source.
inline void check_sequence(const Architecture& model, std::span<const Token> ids,
                           int64_t max_tokens, std::string_view what) {
  if (ids.empty() || std::ssize(ids) > max_tokens) {
    throw InputError(what, " has ", ids.size(), " tokens, and needs from 1 to ", max_tokens);
  }
  for (const Token id : ids) {
    if (id >= 0 && id < model.vocab) continue;
    throw InputError(what, " has token id ", id, ", but the model's vocabulary has ", model.vocab,
                     " ids. Is this the model's tokenizer?");
  }
}

}  // namespace samestep
