#include "model/families/families.h"

#include "core/json_fields.h"

namespace samestep {

// Each is defined in the file of its name.
Family llama_family(), qwen2_family(), qwen3_family(), qwen3_moe_family(), granite_moe_family(),
    nemotron_h_family();

Family family_of(const JsonFields& config) {
  return config.choose<Family (*)()>("model_type", {{"llama", llama_family},
                                                    {"qwen2", qwen2_family},
                                                    {"qwen3", qwen3_family},
                                                    {"qwen3_moe", qwen3_moe_family},
                                                    {"granitemoe", granite_moe_family},
                                                    {"nemotron_h", nemotron_h_family}})();
}

}  // namespace samestep
