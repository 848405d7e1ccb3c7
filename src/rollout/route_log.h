#pragma once

#include <algorithm>
#include <span>

#include "core/types.h"
#include "kernels/attention_layout.h"

namespace samestep {

// The experts that each cached token took. They are kept by the token's slot in the KV cache, so
// that whoever shares or reuses a page has its routes too.
class RouteLog {
 public:
  // A width of 0 records nothing.
  explicit RouteLog(int64_t ids_per_token) : width_(ids_per_token) {}

  int64_t width() const { return width_; }

  void write(std::span<const int64_t> slots, const RouteRecord& routes) {
    for (int64_t row = 0; row < std::ssize(slots); ++row) {
      by_slot_.resize(std::max<size_t>(by_slot_.size(), (slots[row] + 1) * width_));
      std::copy_n(routes.begin() + row * width_, width_, by_slot_.begin() + slots[row] * width_);
    }
  }

  RouteRecord read(std::span<const KeyTile> context) const {
    RouteRecord routes;
    for (const auto& [index, count] : context) {
      const auto first = by_slot_.begin() + index * kTileSlots * width_;
      routes.insert(routes.end(), first, first + count * width_);
    }
    return routes;
  }

 private:
  int64_t width_;
  RouteRecord by_slot_;
};

}  // namespace samestep
