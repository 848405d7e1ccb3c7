#include "emulator/warpgroup.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "emulator/block.h"
#include "emulator/emulator.h"
#include "emulator/warp.h"

namespace samestep::emulator {
namespace {

constexpr int kGroupWarps = 4;
constexpr int kRowBytes = 32;

struct Started {
  WarpgroupMma mma;
  std::vector<float> before;  // Empty if an earlier one in flight has the same sums.
  int64_t group;
};

// A thread's MMAs in flight, oldest first.
struct Batch {
  int64_t launch = 0;
  bool is_open = false;
  int64_t groups = 0;
  std::vector<Started> mmas = {};
  size_t finishing = 0;  // How many of them the thread is waiting for.
};

Batch& own_batch() {
  static std::array<Batch, 1024> batches;
  Batch& batch = batches[coordinates.thread.x];
  if (batch.launch != counters().launches) batch = {counters().launches};  // That may have failed.
  return batch;
}

// Saves the sums of an MMA in flight, unless an earlier one has, and poisons them.
void hide_sums(std::vector<Started>& mmas, size_t index) {
  auto& [mma, before, group] = mmas[index];
  const auto shares_sums = [&, sums = mma.sums](const Started& other) {
    return other.mma.sums == sums;
  };
  if (!before.empty() || std::ranges::any_of(std::span(mmas).first(index), shares_sums)) return;
  before.assign(mma.sums, mma.sums + ptrdiff_t{4} * mma.tiles);
  std::memset(mma.sums, kPoison, before.size() * sizeof(float));
}

constexpr int kMostRows = 256;

// A factor's values, by their place in the sum and then by row.
using Terms = std::array<std::array<float, kMostRows>, kRowBytes>;

// The fields are those of the PTX manual's "Matrix Descriptor Format". The swizzle flips bits 4 to
// 6 of an address by its bits 7 to 9.
struct Descriptor {
  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3FFF) << 4),
        leading((bits >> 16 & 0x3FFF) << 4),
        stride((bits >> 32 & 0x3FFF) << 4) {
    if (bits >> 46 != uint64_t{1} << 16) fail("a descriptor without the 128-byte swizzle");
    if (start % 1024 + kRowBytes > 128) fail("a swizzled matrix off its 1024-byte boundary");
  }

  // The 16 bytes at an offset in a line of 128.
  const uint8_t* chunk(int line, uint64_t offset) const {
    const uint64_t plain = start + line / 8 * stride + uint64_t{128} * (line % 8) + offset;
    const uint8_t* bytes =
        static_cast<uint8_t*>(dynamic_shared_memory()) + (plain ^ (plain >> 3 & 0x70));
    check_shared(bytes, 16);
    return bytes;
  }

  uint64_t start, leading, stride;
};

float bf16_at(const uint8_t* bytes, ptrdiff_t index) {
  return from_bf16(bytes[2 * index] | bytes[2 * index + 1] << 8);
}

void read_k_major(const Descriptor& from, int first_row, int rows, bool is_e4m3, Terms& terms) {
  const int in_chunk = is_e4m3 ? 16 : 8;
  for (int row = 0; row < rows; ++row) {
    for (int half = 0; half < 2; ++half) {
      const uint8_t* bytes = from.chunk(first_row + row, uint64_t{16} * half);
      for (int i = 0; i < in_chunk; ++i)
        terms[half * in_chunk + i][row] = is_e4m3 ? from_e4m3(bytes[i]) : bf16_at(bytes, i);
    }
  }
}

// A line holds one term of 64 rows. The next 64 rows are the leading offset further on.
void read_mn_major(const Descriptor& from, int first_row, int rows, bool is_e4m3, Terms& terms) {
  if (is_e4m3 || from.start % 1024 != 0) fail("a factor that cannot be transposed");
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < rows; row += 8) {
      const uint64_t at = first_row + row;
      const uint8_t* bytes = from.chunk(k, at / 64 * from.leading + at % 64 * 2);
      for (int i = 0; i < 8; ++i) terms[k][row + i] = bf16_at(bytes, i);
    }
  }
}

// They are laid out as mma_bf16's.
void read_registers(int lane, const std::array<uint32_t, 4>& words, Terms& terms) {
  for (int i = 0; i < 8; ++i) {
    terms[i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2 * 8 + lane / 4] =
        from_bf16(words[i / 2] >> i % 2 * 16);
  }
}

// One warp's 16 rows of the batch's MMA number `index`.
void multiply(const LaneOperands& batches, size_t index) {
  const auto started = [&](int lane) -> const Started& {
    return static_cast<Batch*>(batches[lane])->mmas[index];
  };
  const WarpgroupMma& first = started(0).mma;
  const int first_row = static_cast<int>(coordinates.thread.x) / kLanes % kGroupWarps * 16;
  static Terms a, b;
  if (first.a_in_registers) {
    for (int lane = 0; lane < kLanes; ++lane)
      read_registers(lane, started(lane).mma.a_in_registers.value(), a);
  } else {
    (first.transposes_a ? read_mn_major : read_k_major)(Descriptor(first.a), first_row, 16,
                                                        first.is_e4m3, a);
  }
  (first.transposes_b ? read_mn_major : read_k_major)(Descriptor(first.b), 0, 8 * first.tiles,
                                                      first.is_e4m3, b);
  static std::array<std::array<float, kMostRows>, 16> product;
  for (int row = 0; row < 16; ++row) {
    std::fill_n(product[row].begin(), 8 * first.tiles, 0.0F);
    for (int k = 0; k < (first.is_e4m3 ? 32 : 16); ++k) {
      for (int column = 0; column < 8 * first.tiles; ++column)
        product[row][column] += a[k][row] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& [mma, before, group] = started(lane);
    if (mma.a != first.a || mma.b != first.b) fail("lanes give different descriptors");
    std::ranges::copy(before, mma.sums);
    for (int i = 0; i < 4 * mma.tiles; ++i) {
      mma.sums[i] = (mma.adds ? mma.sums[i] : 0) +
                    product[lane / 4 + (i % 4 >= 2 ? 8 : 0)][i / 4 * 8 + lane % 4 * 2 + i % 2];
    }
  }
  ++counters().warpgroup_mmas;
}

void finish_batches(const LaneOperands& batches) {
  if (std::ranges::count(batches, nullptr) > 0) fail("a matrix instruction needs all 32 lanes");
  const size_t count = static_cast<Batch*>(batches[0])->finishing;
  for (void* batch : batches) {
    if (static_cast<Batch*>(batch)->finishing != count) fail("lanes start different MMAs");
  }
  for (size_t index = 0; index < count; ++index) multiply(batches, index);
}

}  // namespace

void begin_warpgroup_mmas() {
  if (settings().architecture != 90) fail("only sm_90 has warpgroup MMAs");
  if (coordinates.block_size.x % (kGroupWarps * kLanes) != 0) fail("a partial warpgroup");
  own_batch().is_open = true;
}

void start_warpgroup_mma(const WarpgroupMma& mma) {
  Batch& batch = own_batch();
  if (!batch.is_open) fail("a warpgroup MMA without its fence");
  if (has_unpublished_copies()) fail("a warpgroup MMA after copies that were not published");
  batch.mmas.push_back({mma, {}, batch.groups});
  hide_sums(batch.mmas, batch.mmas.size() - 1);
}

void commit_warpgroup_mmas() {
  own_batch().is_open = false;
  ++own_batch().groups;
}

void finish_warpgroup_mmas(int pending_groups) {
  Batch& batch = own_batch();
  if (batch.is_open) fail("a wait for warpgroup MMAs that were not committed");
  const auto is_due = [&](const Started& each) {
    return each.group < batch.groups - pending_groups;
  };
  batch.finishing = std::ranges::count_if(batch.mmas, is_due);
  meet_warp(0xFFFFFFFFU, finish_batches, &batch);
  std::erase_if(batch.mmas, is_due);
  for (size_t index = 0; index < batch.mmas.size(); ++index) hide_sums(batch.mmas, index);
}

}  // namespace samestep::emulator
