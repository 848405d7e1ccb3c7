#pragma once

#include <string>
#include <vector>

#include "model/architecture.h"

// Gemma's per-layer embeddings. A token has a narrow input for each layer, which gates a branch
// there. Each input is one of Architecture::carried.
namespace samestep {

// The prologue that makes them all. They must be equally wide.
LayerPtr add_per_layer_embedding(Architecture& model, const std::string& root, int64_t vocab,
                                 const std::vector<size_t>& inputs);
// The branch that reads one.
LayerPtr add_per_layer_gate(Architecture& model, const std::string& prefix, size_t input);

}  // namespace samestep
