#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/attention_layout.h"
#include "rollout/page_pool.h"

namespace samestep {

// Layers with a sliding window have a pool of their own, to which a sequence gives back each page
// that has left the window.
struct PagePools {
  int64_t page_tokens;  // A multiple of kTileSlots.
  PagePool all;
  int64_t window = 0;
  PagePool recent{0};
};

// The pages that hold one sequence's keys and values. A copy shares them. A shared page is never
// written again: each holder goes on in a page of its own, and leaves the shared one partly filled.
class PageTable {
 public:
  explicit PageTable(PagePools& pools) : pools_(pools) {}
  PageTable(const PageTable& other);
  PageTable& operator=(const PageTable&) = delete;
  ~PageTable() { clear(); }

  int64_t length() const { return length_; }
  std::vector<KeyTile> tiles() const;
  std::vector<KeyTile> recent_tiles() const;  // For the layers with a window.

  // Of each pool.
  int64_t pages_needed(int64_t more_tokens) const;
  void extend(int64_t more_tokens);
  // Once its tokens are computed and published. Those of the prompt stay in the prefix cache.
  void drop_old_pages(int64_t prompt_tokens);
  void clear();
  // With a table of the same pools.
  void swap(PageTable& other) noexcept;

  // Fills an empty table with the published pages that `tokens` begins with.
  void reuse_prefix(std::span<const Token> tokens);
  // Publishes the leading pages that are full. `tokens` is the sequence, all computed.
  void publish(std::span<const Token> tokens);

 private:
  struct Held {
    Page page = 0;
    int64_t tokens = 0;
    std::optional<Page> recent = {};
  };

  int64_t room_in_last_page() const;
  int64_t first_tile_of(Page page) const { return page * pools_.page_tokens / kTileSlots; }
  void retain_pages();

  PagePools& pools_;
  std::vector<Held> pages_;
  int64_t dropped_pages_ = 0;  // These and their tokens have left the window.
  int64_t dropped_tokens_ = 0;
  int64_t length_ = 0;
  int64_t published_pages_ = 0;
  Prefix prefix_ = kEmptyPrefix;
};

}  // namespace samestep
