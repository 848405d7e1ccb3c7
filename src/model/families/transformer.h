#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "model/families/parts.h"

// What the families with Llama's layout and tensor names share.
namespace samestep {

// Adds a layer's second mixer. `prefix` is the layer's, such as "model.layers.3.".
using AddFeedForward =
    std::function<Mixer(Architecture& model, const std::string& prefix, int64_t layer)>;

// A family with experts gives their shape.
Architecture transformer(const JsonFields& config, const AttentionVariant& variant,
                         const AddFeedForward& add_feed_forward, const ExpertShape& experts = {});

MlpMixer add_swiglu(Architecture& model, const std::string& prefix, const JsonFields& config,
                    bool bias);

}  // namespace samestep
