#include "rollout/page_table.h"

#include <algorithm>
#include <utility>

namespace samestep {

PageTable::PageTable(const PageTable& other)
    : pools_(other.pools_),
      pages_(other.pages_),
      dropped_pages_(other.dropped_pages_),
      dropped_tokens_(other.dropped_tokens_),
      length_(other.length_),
      published_pages_(other.published_pages_),
      prefix_(other.prefix_) {
  retain_pages();
}

void PageTable::retain_pages() {
  for (const Held& held : pages_) {
    pools_.all.retain(held.page);
    if (held.recent) pools_.recent.retain(*held.recent);
  }
}

std::vector<KeyTile> PageTable::tiles() const {
  std::vector<KeyTile> tiles;
  for (const Held& held : pages_) append_tiles(tiles, first_tile_of(held.page), held.tokens);
  return tiles;
}

std::vector<KeyTile> PageTable::recent_tiles() const {
  std::vector<KeyTile> tiles;
  if (dropped_tokens_ > 0) tiles.push_back({kDroppedTile, dropped_tokens_});
  for (const Held& held : std::span(pages_).subspan(dropped_pages_)) {
    if (held.recent) append_tiles(tiles, first_tile_of(*held.recent), held.tokens);
  }
  return tiles;
}

int64_t PageTable::room_in_last_page() const {
  if (pages_.empty() || pools_.all.shared(pages_.back().page)) return 0;
  return pools_.page_tokens - pages_.back().tokens;
}

int64_t PageTable::pages_needed(int64_t more_tokens) const {
  return ceil_div(std::max<int64_t>(more_tokens - room_in_last_page(), 0), pools_.page_tokens);
}

void PageTable::extend(int64_t more_tokens) {
  length_ += more_tokens;
  while (more_tokens > 0) {
    if (room_in_last_page() == 0) {
      pages_.push_back({pools_.all.allocate(), 0});
      if (pools_.window > 0) pages_.back().recent = pools_.recent.allocate();
    }
    const int64_t added = std::min(more_tokens, room_in_last_page());
    pages_.back().tokens += added;
    more_tokens -= added;
  }
}

// The last page stays, as it may be filled further.
void PageTable::drop_old_pages(int64_t prompt_tokens) {
  const int64_t first = first_read(length_ + 1, pools_.window);
  for (; dropped_pages_ + 1 < std::ssize(pages_); ++dropped_pages_) {
    Held& held = pages_[dropped_pages_];
    if (dropped_tokens_ + held.tokens > first) return;
    dropped_tokens_ += held.tokens;
    const std::optional<Page> page = std::exchange(held.recent, {});
    if (!page) continue;
    dropped_tokens_ <= prompt_tokens ? pools_.recent.release(*page) : pools_.recent.discard(*page);
  }
}

void PageTable::clear() {
  // Last page first, so that a prefix is evicted from its end.
  for (; !pages_.empty(); pages_.pop_back()) {
    pools_.all.release(pages_.back().page);
    if (const auto page = pages_.back().recent) pools_.recent.release(*page);
  }
  length_ = published_pages_ = dropped_pages_ = dropped_tokens_ = 0;
  prefix_ = kEmptyPrefix;
}

void PageTable::swap(PageTable& other) noexcept {
  std::swap(pages_, other.pages_);
  std::swap(dropped_pages_, other.dropped_pages_);
  std::swap(dropped_tokens_, other.dropped_tokens_);
  std::swap(length_, other.length_);
  std::swap(published_pages_, other.published_pages_);
  std::swap(prefix_, other.prefix_);
}

// Under a window, a prefix is of use only if its last page, and all that its next token reads, are
// still among the recent ones.
void PageTable::reuse_prefix(std::span<const Token> tokens) {
  const int64_t size = pools_.page_tokens;
  int64_t missing_until = 0;
  for (Prefix prefix = kEmptyPrefix; (std::ssize(pages_) + 1) * size <= std::ssize(tokens);) {
    const auto own = tokens.subspan(pages_.size() * size, size);
    const auto found = pools_.all.find(prefix, own);
    if (!found) break;
    const auto recent = pools_.recent.find(std::exchange(prefix, found->prefix), own);
    pages_.push_back({found->page, size, recent ? std::optional(recent->page) : std::nullopt});
    const int64_t length = std::ssize(pages_) * size;
    if (pools_.window > 0 && !recent) missing_until = length;
    if (std::min(first_read(length + 1, pools_.window), length - size) < missing_until) continue;
    length_ = length;
    prefix_ = prefix;
  }
  published_pages_ = length_ / size;
  pages_.resize(published_pages_);
  retain_pages();
  drop_old_pages(length_);
}

// A recent page is found by the prefixes of the other pool, which outlast it.
void PageTable::publish(std::span<const Token> tokens) {
  const int64_t size = pools_.page_tokens;
  while (published_pages_ < std::ssize(pages_) && pages_[published_pages_].tokens == size) {
    const Held& held = pages_[published_pages_];
    const auto own = tokens.subspan(published_pages_++ * size, size);
    if (held.recent) pools_.recent.publish(*held.recent, prefix_, own);
    prefix_ = pools_.all.publish(held.page, prefix_, own);
  }
}

}  // namespace samestep
