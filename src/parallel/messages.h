#pragma once

#include "parallel/layout.h"

namespace samestep {

// What one rank sends, for `samestep plan`.
struct Messages {
  double within = 0;  // Bytes that stay in its domain.
  double across = 0;  // Bytes that leave it.
  double calls = 0;

  // One collective along an axis, in which a rank sends this much to each of the others.
  static Messages along(const Axis& axis, const Layout& layout, double bytes_to_each) {
    if (axis.size == 1) return {};
    const int64_t near = std::clamp<int64_t>(layout.domain_ranks / axis.stride, 1, axis.size);
    return {(near - 1) * bytes_to_each, (axis.size - near) * bytes_to_each, 1};
  }

  Messages operator+(const Messages& other) const {
    return {within + other.within, across + other.across, calls + other.calls};
  }
  Messages& operator+=(const Messages& other) { return *this = *this + other; }
  Messages operator*(double times) const { return {within * times, across * times, calls * times}; }
};

}  // namespace samestep
