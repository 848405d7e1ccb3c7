#pragma once

#include <cstdint>

// Hopper's asynchronous MMA, by four adjacent warps, of factors in shared memory. It is the only
// way to that card's FP8 tensor cores, and exists only in code for sm_90a. The tests' emulator has
// a twin of each function.
namespace samestep::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SAMESTEP_ON_HOPPER(...) asm volatile(__VA_ARGS__)
__device__ constexpr bool has_warpgroup_mma() { return true; }
#else
#define SAMESTEP_ON_HOPPER(...) __trap()
__device__ constexpr bool has_warpgroup_mma() { return false; }
#endif

// These MMAs read by another path than loads do. A thread calls this between its writes to shared
// memory and the barrier that hands them over.
__device__ __forceinline__ void publish_to_warpgroups() {
  SAMESTEP_ON_HOPPER("fence.proxy.async.shared::cta;" :: : "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int kCount>
__device__ __forceinline__ void pin(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

// From here until finish_warpgroup_mmas, only these MMAs may touch the arrays of registers.
template <class... Registers>
__device__ __forceinline__ void begin_warpgroup_mmas(Registers&... registers) {
  (pin(registers), ...);
  SAMESTEP_ON_HOPPER("wgmma.fence.sync.aligned;" :: : "memory");
}

__device__ __forceinline__ void commit_warpgroup_mmas() {
  SAMESTEP_ON_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory");
}

// Waits for all but the latest groups that were committed.
template <int kPending = 0, class... Registers>
__device__ __forceinline__ void finish_warpgroup_mmas(Registers&... registers) {
  SAMESTEP_ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(registers), ...);
}

// The instruction names each register. The other operands come first, to keep their numbers.
// clang-format off
#define SAMESTEP_NAMES_2 "%3, %4, %5, %6, %7, %8, %9, %10"
#define SAMESTEP_NAMES_4 SAMESTEP_NAMES_2 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define SAMESTEP_NAMES_6 SAMESTEP_NAMES_4 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define SAMESTEP_NAMES_8 SAMESTEP_NAMES_6 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define SAMESTEP_NAMES_12 SAMESTEP_NAMES_8 \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50"
#define SAMESTEP_NAMES_16 SAMESTEP_NAMES_12 \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define SAMESTEP_NAMES_24 SAMESTEP_NAMES_16 \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82" \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define SAMESTEP_NAMES_32 SAMESTEP_NAMES_24 \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define SAMESTEP_SUMS_1(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SAMESTEP_SUMS_2(i) SAMESTEP_SUMS_1(i), SAMESTEP_SUMS_1(i + 1)
#define SAMESTEP_SUMS_4(i) SAMESTEP_SUMS_2(i), SAMESTEP_SUMS_2(i + 2)
#define SAMESTEP_SUMS_6(i) SAMESTEP_SUMS_4(i), SAMESTEP_SUMS_2(i + 4)
#define SAMESTEP_SUMS_8(i) SAMESTEP_SUMS_4(i), SAMESTEP_SUMS_4(i + 4)
#define SAMESTEP_SUMS_12(i) SAMESTEP_SUMS_8(i), SAMESTEP_SUMS_4(i + 8)
#define SAMESTEP_SUMS_16(i) SAMESTEP_SUMS_8(i), SAMESTEP_SUMS_8(i + 8)
#define SAMESTEP_SUMS_24(i) SAMESTEP_SUMS_16(i), SAMESTEP_SUMS_8(i + 16)
#define SAMESTEP_SUMS_32(i) SAMESTEP_SUMS_16(i), SAMESTEP_SUMS_16(i + 16)
#define SAMESTEP_MMA(tiles, kind, options) \
  SAMESTEP_ON_HOPPER("{ .reg .pred adds; setp.ne.b32 adds, %2, 0;" \
                     " wgmma.mma_async.sync.aligned." kind " {" SAMESTEP_NAMES_##tiles "}," \
                     " %0, %1, adds, " options "; }" \
                     : "+l"(a), "+l"(b), "+r"(adds), SAMESTEP_SUMS_##tiles(0) :: "memory")
#define SAMESTEP_MMA_OF_WIDTH(tiles, n) \
  if constexpr (kTiles == tiles && kE4m3) SAMESTEP_MMA(tiles, "m64n" #n "k32.f32.e4m3.e4m3", "1, 1"); \
  if constexpr (kTiles == tiles && !kE4m3) SAMESTEP_MMA(tiles, "m64n" #n "k16.f32.bf16.bf16", "1, 1, 0, 0")
#define SAMESTEP_MMA_TRANSPOSING(a_and_b) SAMESTEP_MMA(16, "m64n128k16.f32.bf16.bf16", "1, 1, " a_and_b)
#define SAMESTEP_MMA_FROM_REGISTERS(tiles, n, ...) \
  SAMESTEP_ON_HOPPER("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16" \
                     " {" SAMESTEP_NAMES_##tiles "}, {" #__VA_ARGS__ "}, %0, 1, 1, 1, 1;" \
                     : "+l"(b), "+r"(unused[0]), "+r"(unused[1]), SAMESTEP_SUMS_##tiles(0) \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]) : "memory")
// clang-format on

// Starts sums[64, 8 kTiles] = a b^T, plus the sums if `adds`, over 32 bytes of BF16 or E4M3 from
// each row that the two descriptors name. A transposed factor has a line of memory for each of the
// 16 terms instead. Warp w has rows from 16w, in tiles laid out as mma_bf16's.
template <bool kE4m3, bool kTransposesA = false, bool kTransposesB = false, int kTiles>
__device__ __forceinline__ void warpgroup_mma([[maybe_unused]] float (&sums)[kTiles][4],
                                              [[maybe_unused]] uint64_t a,
                                              [[maybe_unused]] uint64_t b,
                                              [[maybe_unused]] int adds) {
  if constexpr (kTransposesB) {
    static_assert(kTiles == 16 && !kE4m3);
    if constexpr (kTransposesA) SAMESTEP_MMA_TRANSPOSING("1, 1");
    if constexpr (!kTransposesA) SAMESTEP_MMA_TRANSPOSING("0, 1");
  } else {
    static_assert(!kTransposesA && kTiles <= 32 &&
                  kTiles % (kTiles > 16  ? 8
                            : kTiles > 8 ? 4
                                         : 2) ==
                      0);
    SAMESTEP_MMA_OF_WIDTH(2, 16);
    SAMESTEP_MMA_OF_WIDTH(4, 32);
    SAMESTEP_MMA_OF_WIDTH(6, 48);
    SAMESTEP_MMA_OF_WIDTH(8, 64);
    SAMESTEP_MMA_OF_WIDTH(12, 96);
    SAMESTEP_MMA_OF_WIDTH(16, 128);
    SAMESTEP_MMA_OF_WIDTH(24, 192);
    SAMESTEP_MMA_OF_WIDTH(32, 256);
  }
}

// The same, but it always adds, `a` is in registers as for mma_bf16, and `b` is transposed.
template <int kTiles>
__device__ __forceinline__ void warpgroup_mma_from_registers(
    [[maybe_unused]] float (&sums)[kTiles][4], [[maybe_unused]] const uint32_t (&a)[4],
    [[maybe_unused]] uint64_t b) {
  static_assert(kTiles == 8 || kTiles == 16);
  [[maybe_unused]] int unused[2] = {};  // They give the sums the numbers that they have above.
  // clang-format off
  if constexpr (kTiles == 8) SAMESTEP_MMA_FROM_REGISTERS(8, 64, %35, %36, %37, %38);
  if constexpr (kTiles == 16) SAMESTEP_MMA_FROM_REGISTERS(16, 128, %67, %68, %69, %70);
  // clang-format on
}

}  // namespace samestep::cuda
