#include "parallel/transfers.h"

#include <ATen/ops/tensor.h>

#include <algorithm>

#include "core/error.h"
#include "ops/buffers.h"
#include "parallel/checksum.h"

namespace samestep {
namespace {

using Patch = Move::Patch;

// Where `part` lies, given where its box begins.
Patch patch_of(const Box& part, const Box& box, int64_t offset) {
  const int64_t stride = box.columns.size;
  offset += (part.rows.begin - box.rows.begin) * stride + part.columns.begin - box.columns.begin;
  return {part, offset, stride};
}

// Sender and receiver both list the overlaps in this order.
std::vector<Patch> overlaps(const Boxes& from, const Boxes& to, bool at_sender) {
  std::vector<Patch> patches;
  int64_t from_offset = 0;
  for (const Box& source : from) {
    int64_t to_offset = 0;
    for (const Box& target : to) {
      if (const Box part = source.overlap(target); part.values() > 0) {
        patches.push_back(at_sender ? patch_of(part, source, from_offset)
                                    : patch_of(part, target, to_offset));
      }
      to_offset += target.values();
    }
    from_offset += source.values();
  }
  return patches;
}

// Patches of one shape at even distances, which one view covers. Experts that are split by width
// have a patch each, and on a device every copy is a launch.
struct Stack {
  Patch first;
  int64_t count = 1;
  int64_t step = 0;      // In storage.
  int64_t row_step = 0;  // In the matrix.

  // With an odd number of values, a patch may be padded in a message.
  bool try_to_add(const Patch& next) {
    const Box& box = first.box;
    const int64_t distance = next.offset - first.offset;
    const int64_t rows_apart = next.box.rows.begin - box.rows.begin;
    const bool alike = next.box.rows.size == box.rows.size && next.box.columns == box.columns &&
                       next.stride == first.stride && box.values() % 2 == 0 && distance > 0;
    if (!alike) return false;
    if (count == 1) std::tie(step, row_step) = std::pair(distance, rows_apart);
    if (distance != count * step || rows_apart != count * row_step) return false;
    ++count;
    return true;
  }

  Tensor in(const Tensor& storage) const {
    return storage.as_strided({count, first.box.rows.size, first.box.columns.size},
                              {step, first.stride, 1}, storage.storage_offset() + first.offset);
  }
};

std::vector<Stack> stacks_of(std::span<const Patch> patches) {
  std::vector<Stack> stacks;
  for (const Patch& patch : patches) {
    if (stacks.empty() || !stacks.back().try_to_add(patch)) stacks.push_back({patch});
  }
  return stacks;
}

// Of boxes that are stored in order.
std::vector<Patch> whole_patches(const Boxes& boxes) {
  std::vector<Patch> patches;
  for (int64_t used = 0; const Box& box : boxes) {
    patches.push_back(patch_of(box, box, std::exchange(used, used + box.values())));
  }
  return patches;
}

void copy_or_add(const Tensor& values, const Tensor& target, Arrival arrival) {
  arrival == Arrival::kAdd ? target.add_(values) : target.copy_(values);
}

// Copies the values that stay on this rank, in stacks that are evenly spaced on both sides.
void move_locally(const Transfer& transfer, int64_t rank, Arrival arrival) {
  std::span<const Patch> arriving = transfer.move->received[rank];
  for (const Stack& leaving : stacks_of(transfer.move->sent[rank])) {
    const Tensor values = leaving.in(transfer.from);
    for (int64_t done = 0; const Stack& stack : stacks_of(arriving.first(leaving.count))) {
      copy_or_add(values.narrow(0, std::exchange(done, done + stack.count), stack.count),
                  stack.in(transfer.to), arrival);
    }
    arriving = arriving.subspan(leaving.count);
  }
}

// Messages are counted in floats, so that a patch of any type begins aligned.
int64_t floats_for(const Patch& patch, at::ScalarType wire) {
  return ceil_div(patch.box.values() * static_cast<int64_t>(c10::elementSize(wire)), sizeof(float));
}

int64_t message_size(std::span<const Transfer> transfers, Move::ByPeer Move::* side, int64_t peer) {
  int64_t size = 0;
  for (const Transfer& each : transfers) {
    for (const Patch& patch : (each.move->*side)[peer]) size += floats_for(patch, each.wire);
  }
  return size;
}

Counts message_sizes(const RankGroup& group, std::span<const Transfer> transfers,
                     Move::ByPeer Move::* side) {
  Counts sizes(group.size());
  for (int64_t peer = 0; peer < group.size(); ++peer) {
    if (peer != group.rank()) sizes[peer] = message_size(transfers, side, peer);
  }
  return sizes;
}

int64_t largest_share(std::span<const Transfer> transfers, Move::ByPeer Move::* side) {
  int64_t size = 0;
  for (int64_t peer = 0; peer < std::ssize(transfers[0].move->*side); ++peer)
    size = std::max(size, message_size(transfers, side, peer));
  return size;
}

// Hands out a buffer, a stack at a time.
struct Cursor {
  Tensor buffer;
  int64_t used = 0;

  Tensor next(const Stack& stack, at::ScalarType wire) {
    const Box& box = stack.first.box;
    const int64_t floats = stack.count * floats_for(stack.first, wire);
    const Tensor room = buffer.narrow(0, std::exchange(used, used + floats), floats).view(wire);
    return room.narrow(0, 0, stack.count * box.values())
        .view({stack.count, box.rows.size, box.columns.size});
  }

  void write(std::span<const Transfer> transfers, int64_t receiver) {
    for (const auto& [move, from, to, wire] : transfers) {
      for (const Stack& stack : stacks_of(move->sent[receiver]))
        next(stack, wire).copy_(stack.in(from));
    }
  }

  void read(std::span<const Transfer> transfers, int64_t sender, Arrival arrival) {
    for (const auto& [move, from, to, wire] : transfers) {
      for (const Stack& stack : stacks_of(move->received[sender]))
        copy_or_add(next(stack, wire), stack.in(to), arrival);
    }
  }
};

}  // namespace

Move::Move(std::span<const Boxes> from, std::span<const Boxes> to, int64_t rank) {
  const Boxes own_from = coalesced(from[rank]);
  const Boxes own_to = coalesced(to[rank]);
  for (size_t peer = 0; peer < from.size(); ++peer) {
    sent.push_back(overlaps(own_from, coalesced(to[peer]), /*at_sender=*/true));
    received.push_back(overlaps(coalesced(from[peer]), own_to, /*at_sender=*/false));
  }
}

void send_all(const RankGroup& group, std::span<const Transfer> transfers, Arrival arrival) {
  if (transfers.empty()) return;
  const Counts sent = message_sizes(group, transfers, &Move::sent);
  Cursor out{recycled_beside(transfers[0].to, {total(sent)})};
  for (int64_t peer = 0; peer < group.size(); ++peer) {
    if (peer != group.rank()) out.write(transfers, peer);
  }
  Cursor in{group.exchange(out.buffer, sent, message_sizes(group, transfers, &Move::received))};
  for (int64_t peer = 0; peer < group.size(); ++peer) {
    if (peer != group.rank()) {
      in.read(transfers, peer, arrival);
      continue;
    }
    for (const Transfer& each : transfers) move_locally(each, peer, arrival);
  }
}

RankGroup::Wait start_reduce_to_shares(const RankGroup& group,
                                       std::span<const Transfer> transfers) {
  if (transfers.empty()) return [] {};
  const int64_t size = largest_share(transfers, &Move::sent);
  const Tensor blocks = recycled_beside(transfers[0].to, {group.size(), size});
  for (int64_t peer = 0; peer < group.size(); ++peer) {
    Cursor out{blocks[peer]};
    out.write(transfers, peer);
    out.buffer.slice(0, out.used).zero_();
  }
  const Tensor sums = recycled_beside(blocks, {size});
  return [wait = group.start_reduce_scatter(blocks, sums), sums, own = group.rank(),
          all = std::vector(transfers.begin(), transfers.end())] {
    wait();
    Cursor{sums}.read(all, own, Arrival::kAdd);
  };
}

RankGroup::Wait start_gather_shares(const RankGroup& group, std::span<const Transfer> transfers) {
  if (transfers.empty()) return [] {};
  const int64_t size = largest_share(transfers, &Move::received);
  Cursor own{recycled_beside(transfers[0].to, {size})};
  own.write(transfers, group.rank());
  const Tensor blocks = recycled_beside(own.buffer, {group.size(), size});
  return [wait = group.start_gather(own.buffer, blocks), blocks,
          all = std::vector(transfers.begin(), transfers.end())] {
    wait();
    for (int64_t peer = 0; peer < blocks.size(0); ++peer)
      Cursor{blocks[peer]}.read(all, peer, Arrival::kCopy);
  };
}

// The receiver sums over its own boxes rather than the plan, so a misplaced value is caught too.
void verify_copies(const RankGroup& group, std::span<const Transfer> transfers,
                   std::span<const std::pair<size_t, Boxes>> arrived) {
  // A row for what went to each peer, and a last one for what is here.
  const auto count = std::ssize(transfers);
  const int64_t peers = group.size();
  Checksums checksums((peers + 1) * count);
  for (int64_t i = 0; i < count; ++i) {
    const Transfer& transfer = transfers[i];
    const auto add = [&](int64_t row, std::span<const Patch> patches, const Tensor& storage) {
      for (const Stack& stack : stacks_of(patches)) {
        checksums.add_stack(row * count + i, stack.in(storage), stack.first.box, stack.row_step,
                            transfer.wire);
      }
    };
    for (int64_t peer = 0; peer < peers; ++peer)
      add(peer, transfer.move->sent[peer], transfer.from);
    add(peers, whole_patches(coalesced(arrived[i].second)), transfer.to);
  }
  const std::vector<int64_t> sums = std::move(checksums).read();
  const Tensor expected =
      group.exchange(at::tensor(sums).view({-1, count}).narrow(0, 0, peers)).sum(0);
  for (int64_t i = 0; i < count; ++i) {
    const auto found = static_cast<uint32_t>(sums[peers * count + i]);
    if (found == static_cast<uint32_t>(expected.data_ptr<int64_t>()[i])) continue;
    throw FatalError(concat("Parameter ", arrived[i].first,
                            " arrived with the wrong checksum. That is a fault ",
                            "in Samestep, the network or a machine's memory"));
  }
}

}  // namespace samestep
