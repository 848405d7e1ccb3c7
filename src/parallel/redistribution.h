#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "parallel/transfers.h"

namespace samestep {

// How master weights reach a model or a checkpoint's files.
//
// Copies a list of matrices to another placement, a bucket at a time, so that the memory it takes
// is bounded by the larger of a bucket and one matrix's shard. What arrives is checked against the
// senders' checksums, and a mismatch is a FatalError.
class Redistribution {
 public:
  static constexpr int64_t kBucketValues = 4 << 20;

  // Whether a rank's bucket that already has `values` values can take `more`.
  static bool fits_bucket(int64_t values, int64_t more) {
    return values == 0 || more == 0 || values + more <= kBucketValues;
  }

  // Returns this rank's shard of a matrix, and the dtype to send it in. A shard that stays in
  // place may be undefined, and is then left out.
  using Source = std::function<std::pair<Tensor, at::ScalarType>(size_t matrix)>;

  Redistribution(RankGroup group, std::span<const Placement> from, std::span<const Placement> to);

  size_t buckets() const { return buckets_.size(); }
  // Every rank fetches every bucket, in order. Gives this rank's part of each of its matrices, as
  // flat tensors on `device`, which may be empty or the source's own.
  std::vector<std::pair<size_t, Tensor>> fetch(size_t bucket, const Source& source,
                                               at::Device device = at::kCPU) const;

 private:
  struct Item {
    size_t matrix;
    Boxes boxes;               // Those that end up here.
    std::optional<Move> move;  // None if it is in place already, on every rank.
  };

  RankGroup group_;
  std::vector<std::vector<Item>> buckets_;
};

}  // namespace samestep
