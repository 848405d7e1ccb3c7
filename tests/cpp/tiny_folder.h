#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace samestep {

constexpr int64_t kTinyVocab = 603;

// Fills a Hugging Face folder with random weights, whose sizes are no multiple of any tile.
void write_tiny_model(const std::filesystem::path& folder, const std::string& family);

}  // namespace samestep
