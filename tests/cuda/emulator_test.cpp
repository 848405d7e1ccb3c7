#include "emulator/emulator.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "kernels/cuda/device.cuh"

// The emulator must compute what a GPU would, and notice the mistakes that a GPU would punish.
namespace samestep::cuda {
namespace {

using Kernel = void (*)(float* out);

std::vector<float> run(Kernel kernel, int threads = 64, size_t shared_bytes = 0) {
  std::vector<float> out(threads);
  launch(kernel, 1, threads, shared_bytes, nullptr, out.data());
  return out;
}

template <class Body>
void expect_fault(const Body& body, const std::string& words) {
  try {
    body();
    ADD_FAILURE() << "No fault said: " << words;
  } catch (const emulator::Fault& fault) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, fault.what());
  }
}

void expect_fault(Kernel kernel, const std::string& words) {
  expect_fault([&] { run(kernel, 64, 1024); }, words);
}

TEST(Emulator, RunsEachThreadOfEachBlockOnce) {
  const auto count = [](int* visits) {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    ++visits[(block * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x];
  };
  emulator::in_every_order([&] {
    std::vector<int> visits(size_t{24} * 35);
    launch(+count, dim3(2, 3, 4), dim3(7, 5), 0, nullptr, visits.data());
    EXPECT_EQ(visits, std::vector<int>(visits.size(), 1));
  });
}

TEST(Emulator, ExchangesValuesWithinWarps) {
  run([](float*) {
    const int lane = lane_index();
    EXPECT_EQ(warp_sum(static_cast<int>(threadIdx.x)), 496 + 1024 * warp_index());
    EXPECT_EQ(__shfl_sync(kAllLanes, lane, 3, 8), lane / 8 * 8 + 3);
    EXPECT_EQ(__shfl_up_sync(kAllLanes, lane, 2), lane < 2 ? lane : lane - 2);
    EXPECT_EQ(__shfl_down_sync(kAllLanes, lane, 1, 16), lane % 16 == 15 ? lane : lane + 1);
    EXPECT_EQ(__match_any_sync(kAllLanes, lane % 2), 0x55555555U << lane % 2);
    EXPECT_EQ(__ballot_sync(lane < 16 ? 0xFFFFU : 0xFFFF0000U, lane % 8 == 0),
              lane < 16 ? 0x101U : 0x1010000U);
    EXPECT_EQ(__syncthreads_count(lane < 3), 6);
    if (lane >= 4) return;
    EXPECT_EQ(__ballot_sync(kAllLanes, 1), 0xFU);
    EXPECT_TRUE(std::isnan(__shfl_sync(kAllLanes, 1.0F, 4)));
  });
}

template <bool kBarrier, int kWriter>
void broadcast(float* out) {
  auto& value = static_shared<float>();
  if (threadIdx.x == kWriter) value = 1;
  if (kBarrier) __syncthreads();
  out[threadIdx.x] = value;
}

TEST(Emulator, ShowsAMissingBarrierInSomeOrder) {
  const auto wrong_orders = [](Kernel kernel) {
    int wrong = 0;
    emulator::in_every_order([&] { wrong += run(kernel) != std::vector<float>(64, 1) ? 1 : 0; });
    return wrong;
  };
  EXPECT_EQ(wrong_orders(broadcast<true, 0>), 0);
  EXPECT_GT(wrong_orders(broadcast<false, 0>), 0);
  EXPECT_GT(wrong_orders(broadcast<false, 63>), 0);
}

TEST(Emulator, PoisonsSharedMemoryForEachBlock) {
  const auto look = [] {
    EXPECT_TRUE(std::isnan(std::exchange(static_shared<float>(), 1)));
    EXPECT_TRUE(std::isnan(std::exchange(*dynamic_shared<float>(), 1)));
  };
  launch(+look, 3, 1, 4, nullptr);
}

TEST(Emulator, LandsCopiesOnlyWhenTheyAreWaitedFor) {
  const auto copy = [](const float* from) {
    auto* to = dynamic_shared<float>();
    to[0] = 7;
    copy_async_4(to, from);
    commit_copies();
    copy_async_16(to + 4, nullptr, false);
    commit_copies();
    EXPECT_TRUE(std::isnan(to[0]));
    wait_for_copies<1>();
    EXPECT_EQ(to[0], 5);
    EXPECT_TRUE(std::isnan(to[7]));
    wait_for_copies<0>();
    EXPECT_EQ(to[7], 0);
  };
  const float five = 5;
  launch(+copy, 1, 1, 32, nullptr, &five);
}

TEST(Emulator, FaultsOnDivergence) {
  expect_fault(
      +[](float*) {
        if (threadIdx.x < 40) __syncthreads();
      },
      "threads exited");
  expect_fault(+[](float*) { __syncthreads(warp_index()); }, "different barriers");
  expect_fault(+[](float*) { lane_index() == 0 ? __syncthreads() : __syncwarp(); }, "never come");
  expect_fault(+[](float*) { __syncwarp(1); }, "its own mask");
  expect_fault(
      +[](float*) {
        uint32_t words[4];
        if (lane_index() > 0) load_matrices(words, dynamic_shared<char>());
      },
      "all 32 lanes");
  EXPECT_EQ(run(broadcast<true, 0>), std::vector<float>(64, 1));
}

TEST(Emulator, FaultsOnBadCopiesAndLaunches) {
  expect_fault(+[](float* out) { copy_async_16(dynamic_shared<char>(), out + 1); }, "misaligned");
  expect_fault(+[](float* out) { copy_async_16(dynamic_shared<char>() + 8, out); }, "misaligned");
  expect_fault(+[](float* out) { copy_async_16(dynamic_shared<char>() + 1024, out); }, "outside");
  expect_fault(+[](float*) { static_shared<char[49153]>(); }, "static shared");
  expect_fault([] { launch(+[] {}, dim3(1, 65536), 1, 0, nullptr); }, "grid");
  expect_fault([] { launch(+[] {}, 1, 1025, 0, nullptr); }, "block's size");
  expect_fault([] { launch(+[] {}, 1, 1, 228 << 10, nullptr); }, "shared memory");
}

TEST(EmulatorDeathTest, SanitizersSeeOverrunsAndMisalignedVectors) {
  GTEST_FLAG_SET(death_test_style, "fast");
  EXPECT_DEATH(run([](float* out) { out[threadIdx.x + 1] = 0; }), "heap-buffer-overflow");
  EXPECT_DEATH(run([](float*) { static_shared<float[63]>()[threadIdx.x] = 0; }), "overflow");
  EXPECT_DEATH(run([](float*) { dynamic_shared<float>()[threadIdx.x] = 0; }, 64, 252), "overflow");
  EXPECT_DEATH(run([](float* out) { *out = load<float4>(out + 2).x; }), "misaligned");
}

// Small integers, which every format holds exactly.
float entry(int row, int column) { return static_cast<float>((5 * row + 3 * column) % 13 - 6); }

// Rows 0 to 15 are one factor and rows 16 to 23 the other.
template <bool kBf16>
void multiply_rows(float* out) {
  auto& rows = static_shared<uint16_t[32][16]>();
  const int lane = lane_index();
  for (int k = 0; k < 16; ++k) {
    rows[lane][k] = kBf16 ? to_bf16(entry(lane, k)) : unpack_e4m3(pack_e4m3(entry(lane, k), 0));
  }
  __syncwarp();
  uint32_t a[4], b[4];
  load_matrices(a, &rows[lane % 16][lane < 16 ? 0 : 8]);
  load_matrices(b, &rows[16 + lane % 16][lane < 16 ? 0 : 8]);
  float sums[4] = {1, 1, 1, 1};
  (kBf16 ? mma_bf16 : mma_fp16)(sums, a, b[0], b[2]);
  for (int i = 0; i < 4; ++i) out[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sums[i];
}

TEST(Emulator, MultipliesTheFragmentsThatItLoads) {
  for (const Kernel kernel : {multiply_rows<true>, multiply_rows<false>}) {
    std::array<float, 128> got{}, expected{};
    const int64_t conflicts = emulator::counters().bank_conflicts;
    launch(kernel, 1, 32, 0, nullptr, got.data());
    expected.fill(1);
    for (int i = 0; i < 128; ++i) {
      for (int k = 0; k < 16; ++k) expected[i] += entry(i / 8, k) * entry(16 + i % 8, k);
    }
    EXPECT_EQ(got, expected);
    // Rows 32 bytes apart use half of the banks, in each of 8 matrices.
    EXPECT_EQ(emulator::counters().bank_conflicts - conflicts, 8 * 4);
  }
}

// Both factors are the same 8 rows of zeros, over and over.
template <bool kPublishes>
void multiply_as_warpgroup(float* out) {
  constexpr uint64_t kDescriptor = uint64_t{1} << 62;
  if (threadIdx.x < 64) copy_async_16(dynamic_shared<uint4>() + threadIdx.x, nullptr, false);
  commit_copies();
  wait_for_copies<0>();
  if (kPublishes) publish_to_warpgroups();
  __syncthreads();
  float sums[1][2][4] = {{{3}}};
  begin_warpgroup_mmas(sums);
  warpgroup_mma<false>(sums[0], kDescriptor, kDescriptor, 1);
  commit_warpgroup_mmas();
  EXPECT_TRUE(std::isnan(sums[0][0][0]));
  finish_warpgroup_mmas(sums);
  out[threadIdx.x] = sums[0][0][0];
}

TEST(Emulator, HoldsWarpgroupsToTheirProtocol) {
  EXPECT_EQ(run(multiply_as_warpgroup<true>, 128, 1024), std::vector<float>(128, 3));
  expect_fault([] { run(multiply_as_warpgroup<false>, 128, 1024); }, "not published");
  expect_fault([] { run(multiply_as_warpgroup<true>, 96, 1024); }, "partial warpgroup");
  const emulator::ScopedSettings blackwell({.architecture = 100});
  expect_fault([] { run(multiply_as_warpgroup<true>, 128, 1024); }, "only sm_90");
}

// Thread 0 asks for 8 lines, from 8 columns before a matrix of ones. All threads then read a value.
template <int kExpectedBytes, bool kWaits = true>
void copy_with_tma(float* out) {
  alignas(16) static const std::array<uint16_t, 8> kOnes = {0x3F80, 0x3F80};
  auto* barrier = &static_shared<Barrier>();
  if (threadIdx.x == 0) {
    init_barrier(barrier, 1);
    arrive_expecting(barrier, kExpectedBytes);
    copy_box(dynamic_shared<char>(), tensor_map(kOnes.data(), 1, 1, 8, 8), -1, -8, barrier);
  }
  __syncthreads();
  if (kWaits) wait_for_phase(barrier, 0);
  out[threadIdx.x] = widen(dynamic_shared<uint16_t>()[64 + threadIdx.x]);
}

TEST(Emulator, LandsABoxSwizzledAndOnlyOnceItIsWaitedFor) {
  std::vector<float> second_line(64);
  second_line[0] = 1;  // The second line's first two chunks change places.
  EXPECT_EQ(run(copy_with_tma<1024>, 64, 1024), second_line);
  EXPECT_TRUE(std::isnan(run(copy_with_tma<1024, false>, 64, 1024)[0]));
  expect_fault(copy_with_tma<2048>, "never ends");
}

TEST(Emulator, HoldsEarlyLaunchesToTheirWait) {
  const auto launch_one = [](void (*kernel)()) { launch_early(kernel, 1, 2, 0, nullptr); };
  launch_one([] { wait_for_earlier_kernels(); });
  expect_fault([&] { launch_one([] {}); }, "must wait");
}

}  // namespace
}  // namespace samestep::cuda
