#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

// XXH64 with seed 0. Checkpoints store these checksums, so the function must never change.
namespace samestep {

uint64_t xxh64(std::span<const std::byte> bytes);
// The value that `xxhsum` prints. It detects corruption, not tampering.
uint64_t file_checksum(const std::filesystem::path& path);

}  // namespace samestep
