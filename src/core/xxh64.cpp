#include "core/xxh64.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <vector>

#include "core/files.h"

namespace samestep {

uint64_t xxh64(std::span<const std::byte> bytes) { return XXH64(bytes.data(), bytes.size(), 0); }

uint64_t file_checksum(const std::filesystem::path& path) {
  constexpr int64_t kPiece = int64_t{1} << 18;  // Small enough to stay in the processor's cache.
  const FileReader file(path);
  std::vector<std::byte> piece;
  XXH64_state_t state;
  XXH64_reset(&state, 0);
  for (int64_t offset = 0; offset < file.size(); offset += kPiece) {
    piece.resize(static_cast<size_t>(std::min(kPiece, file.size() - offset)));
    file.read(offset, piece);
    XXH64_update(&state, piece.data(), piece.size());
  }
  return XXH64_digest(&state);
}

}  // namespace samestep
