#pragma once

#include <span>
#include <vector>

#include "parallel/boxes.h"
#include "parallel/rank_group.h"

// Moves matrices between any two placements, many in one collective.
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
  Tensor from;  // Contiguous. Undefined where the rank has nothing.
  Tensor to;    // Likewise, but then empty.
  at::ScalarType wire = at::kFloat;
};

// Where several ranks send the same value, kAdd sums them in the ranks' order.
enum class Arrival : uint8_t { kCopy, kAdd };

// Carries out all the transfers in one all-to-all.
void send_all(const RankGroup& group, std::span<const Transfer> transfers, Arrival arrival);

// These two are for ranks that hold the same values, of which each has a share. They have read
// `from` when they return, and the function that they return writes `to`.
//
// Adds every rank's values to their shares, in one reduce-scatter.
RankGroup::Wait start_reduce_to_shares(const RankGroup& group, std::span<const Transfer> transfers);
// Copies the shares to every rank, in one all-gather.
RankGroup::Wait start_gather_shares(const RankGroup& group, std::span<const Transfer> transfers);

// Compares the checksums of what was sent and what was copied, and throws a FatalError if they
// differ. `arrived` gives each transfer's matrix, and the boxes of its `to`.
void verify_copies(const RankGroup& group, std::span<const Transfer> transfers,
                   std::span<const std::pair<size_t, Boxes>> arrived);

}  // namespace samestep
