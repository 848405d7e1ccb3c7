#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/types.h"

namespace samestep {

using Page = int64_t;

// Identifies whole pages of tokens from position 0. Ids are never reused, so stale ones miss.
using Prefix = int64_t;
constexpr Prefix kEmptyPrefix = 0;

// Reference counts for the KV cache's pages, and the prefix cache over the full ones.
class PagePool {
 public:
  explicit PagePool(int64_t pages) : capacity_(pages) {}

  int64_t capacity() const { return capacity_; }
  // Pages that nobody holds, whether or not they still stand for a prefix.
  int64_t available() const { return capacity_ - held_; }

  // Needs available() > 0. Evicts the prefix that has been unused longest only as a last resort.
  Page allocate();
  void retain(Page page);
  void release(Page page);
  void discard(Page page);  // Releases it, and if nobody else holds it, forgets its prefix.
  bool shared(Page page) const { return pages_[page].holders > 1; }

  struct Entry {
    Page page;
    Prefix prefix;
  };
  // Offers a full, computed page for reuse. Returns the prefix of `parent` followed by `tokens`.
  Prefix publish(Page page, Prefix parent, std::span<const Token> tokens);
  std::optional<Entry> find(Prefix parent, std::span<const Token> tokens) const;
  void forget_prefixes();

 private:
  // Keyed by the tokens themselves: a hash could collide, and hand a sample another's context.
  using Index = std::map<std::pair<Prefix, Tokens>, Entry>;

  struct State {
    int64_t holders = 0;
    std::optional<Index::iterator> entry;
    std::list<Page>::iterator place_in_idle;
  };

  void unpublish(Page page);

  int64_t capacity_;
  int64_t held_ = 0;
  std::vector<State> pages_;  // Those ever used.
  std::vector<Page> free_;    // A stack, so that little of the cache's memory is ever touched.
  std::list<Page> idle_;      // Published but not held, oldest first.
  Index index_;
  Prefix last_prefix_ = kEmptyPrefix;
};

}  // namespace samestep
