#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>

namespace samestep {

struct Interval {
  int64_t begin = 0;
  int64_t size = 0;

  int64_t end() const { return begin + size; }
  bool contains(int64_t index) const { return index >= begin && index < end(); }

  // Piece `index` of `parts` consecutive pieces, whose sizes differ by at most 1.
  Interval part(int64_t index, int64_t parts) const {
    const int64_t skipped = size * index / parts;
    return {begin + skipped, size * (index + 1) / parts - skipped};
  }
  // The same, for collectives: all pieces have one size, but for the last, which may be empty.
  Interval block(int64_t index, int64_t parts) const {
    const int64_t each = (size + parts - 1) / parts;
    const int64_t skipped = std::min(each * index, size);
    return {begin + skipped, std::min(each, size - skipped)};
  }
  // In units that are `factor` times smaller.
  Interval times(int64_t factor) const { return {begin * factor, size * factor}; }
  Interval shifted(int64_t distance) const { return {begin + distance, size}; }
  // Kernels call it. A copy of theirs could be linked in for a processor without their
  // instructions.
  [[gnu::always_inline]] Interval overlap(const Interval& other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max<int64_t>(std::min(end(), other.end()) - first, 0)};
  }

  auto operator<=>(const Interval&) const = default;
};

}  // namespace samestep
