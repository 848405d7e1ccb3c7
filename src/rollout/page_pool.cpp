#include "rollout/page_pool.h"

#include <stdexcept>

namespace samestep {

Page PagePool::allocate() {
  if (available() == 0) throw std::logic_error("The KV cache has no page left.");
  Page page = std::ssize(pages_);
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (page < capacity_) {
    pages_.emplace_back();
  } else {
    page = idle_.front();
    idle_.pop_front();
    unpublish(page);
  }
  pages_[page].holders = 1;
  ++held_;
  return page;
}

void PagePool::retain(Page page) {
  if (pages_[page].holders++ > 0) return;
  idle_.erase(pages_[page].place_in_idle);
  ++held_;
}

void PagePool::release(Page page) {
  State& state = pages_[page];
  if (--state.holders > 0) return;
  --held_;
  if (state.entry) {
    state.place_in_idle = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

void PagePool::discard(Page page) {
  if (!shared(page)) unpublish(page);
  release(page);
}

void PagePool::unpublish(Page page) {
  if (const auto entry = std::exchange(pages_[page].entry, std::nullopt)) index_.erase(*entry);
}

Prefix PagePool::publish(Page page, Prefix parent, std::span<const Token> tokens) {
  const auto [entry, added] = index_.try_emplace({parent, Tokens(tokens.begin(), tokens.end())},
                                                 Entry{page, ++last_prefix_});
  if (added) pages_[page].entry = entry;
  return entry->second.prefix;
}

std::optional<PagePool::Entry> PagePool::find(Prefix parent, std::span<const Token> tokens) const {
  const auto found = index_.find({parent, Tokens(tokens.begin(), tokens.end())});
  return found != index_.end() ? std::optional(found->second) : std::nullopt;
}

void PagePool::forget_prefixes() {
  for (State& state : pages_) state.entry.reset();
  index_.clear();
  free_.insert(free_.end(), idle_.begin(), idle_.end());
  idle_.clear();
}

}  // namespace samestep
