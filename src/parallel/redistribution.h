#pragma once

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "parallel/boxes.h"
#include "parallel/rank_group.h"

// Reshards matrices between any two placements. This is how gradients reach their owners, and how
// master weights reach a model or a checkpoint's files.
namespace samestep {

// One rank's part in moving one matrix.
struct Move {
  // A box, as it lies in the rank's storage.
  struct Patch {
    Box box;
    int64_t offset;
    int64_t stride;
  };
  using ByPeer = std::vector<std::vector<Patch>>;

  Move() = default;
  // Both placements are over the ranks of one group.
  Move(std::span<const Boxes> from, std::span<const Boxes> to, int64_t rank);

  ByPeer sent;
  ByPeer received;
};

struct Transfer {
  const Move* move;
  Tensor from;  // Contiguous FP32. Undefined where the rank has nothing.
  Tensor to;    // Likewise, but then empty.
  at::ScalarType wire = at::kFloat;
};

// Where several ranks send the same value, kAdd sums them in the ranks' order.
enum class Arrival : uint8_t { kCopy, kAdd };

// Carries out all the transfers in one all-to-all.
void send_all(const RankGroup& group, std::span<const Transfer> transfers, Arrival arrival);

// Copies a list of matrices to another placement, a bucket at a time, so that the memory it takes
// is bounded by the larger of a bucket and one matrix's shard. What arrives is checked against the
// senders' checksums, and a mismatch is a FatalError.
class Redistribution {
 public:
  // Whether a rank's bucket that already has `values` values can take `more`.
  static bool fits_bucket(int64_t values, int64_t more) {
    return values == 0 || more == 0 || values + more <= 4 << 20;
  }

  // Returns this rank's shard of a matrix, and the dtype to send it in. A shard that stays in
  // place may be undefined, and is then left out.
  using Source = std::function<std::pair<Tensor, at::ScalarType>(size_t matrix)>;

  Redistribution(RankGroup group, std::span<const Placement> from, std::span<const Placement> to);

  size_t buckets() const { return buckets_.size(); }
  // Every rank fetches every bucket, in order. Gives the matrices that this rank has a part of, as
  // flat tensors, which may be the source's own. All are on `device`.
  std::vector<std::pair<size_t, Tensor>> fetch(size_t bucket, const Source& source,
                                               at::Device device = at::kCPU) const;

 private:
  struct Item {
    size_t matrix;
    Boxes boxes;               // Those that end up here.
    std::optional<Move> move;  // None if it is in place already, on every rank.
  };

  void verify(std::span<const Transfer> transfers, std::span<const Item* const> items) const;

  RankGroup group_;
  std::vector<std::vector<Item>> buckets_;
};

}  // namespace samestep
