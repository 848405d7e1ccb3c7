#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace samestep {

class JsonFields;

// Radians per position for each pair of a head, from a transformers 4 or 5 config.
std::vector<float> read_rope_frequencies(const JsonFields& config, int64_t head_dim);

// Writes a position's cosines, then its sines. Scalar, so a row cannot depend on its neighbours.
void write_rope_turns(std::span<const float> frequencies, int64_t position, float* turns);

}  // namespace samestep
