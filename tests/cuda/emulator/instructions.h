#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "emulator/block.h"
#include "emulator/emulator.h"
#include "emulator/instructions_tma.h"
#include "emulator/intrinsics.h"
#include "emulator/warp.h"
#include "emulator/warpgroup.h"
#include "kernels/cuda/stream.h"

// The twin of instructions.cuh and instructions_warpgroup.cuh in kernels/cuda.
namespace samestep::cuda {

template <class... Parameters>
void launch_exactly(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                    Stream /*stream*/, bool is_early, const Parameters&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  static_assert((sizeof(Parameters) + ... + 0) <= 4096);
  emulator::run_grid(grid, block, shared_bytes, [=] {
    kernel(arguments...);
    if (emulator::take_wait() != is_early)
      emulator::fail("early launches, and no others, must wait");
  });
}

inline void wait_for_earlier_kernels() { emulator::note_wait(); }

template <class T>
T* dynamic_shared() {
  return static_cast<T*>(emulator::dynamic_shared_memory());
}

template <class T, int kNumber = 0>
T& static_shared() {
  static_assert(std::is_trivially_default_constructible_v<T>);
  static char key = 0;
  return *static_cast<T*>(emulator::static_shared_memory(&key, sizeof(T)));
}

inline uint32_t shared_address(const void* pointer) {
  emulator::check_shared(pointer, 1);
  return static_cast<const char*>(pointer) - dynamic_shared<char>();
}

template <size_t kBytes>
void copy_async(void* to, const void* from, bool present) {
  if (reinterpret_cast<uintptr_t>(from) % kBytes != 0) emulator::fail("a misaligned copy");
  std::array<std::byte, kBytes> bytes{};
  if (present) std::memcpy(bytes.data(), from, kBytes);
  emulator::start_copy(to, bytes.data(), kBytes);
}

inline void copy_async_16(void* to, const void* from, bool present = true) {
  copy_async<16>(to, from, present);
}

inline void copy_async_4(void* to, const void* from, bool present = true) {
  copy_async<4>(to, from, present);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

inline void load_matrices(uint32_t (&words)[4], const void* row) {
  emulator::load_matrices(words, row);
}

inline void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  emulator::load_matrices_transposed(words, row);
}

inline void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma_bf16(sums, a, b0, b1);
}

inline void mma_fp16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma_fp16(sums, a, b0, b1);
}

inline float exp2_fast(float x) { return x < -126 ? 0 : exp2f(x); }

inline uint32_t pack_bf16(float low, float high) {
  return emulator::to_bf16(low) | uint32_t{emulator::to_bf16(high)} << 16;
}

inline uint16_t pack_e4m3(float low, float high) {
  return emulator::to_e4m3(low) | emulator::to_e4m3(high) << 8;
}

inline bool has_unpack_e4m3() { return emulator::settings().architecture >= 89; }

inline uint32_t unpack_e4m3(uint16_t codes) {
  return emulator::e4m3_to_fp16(codes) | uint32_t{emulator::e4m3_to_fp16(codes >> 8)} << 16;
}

inline bool has_warpgroup_mma() { return emulator::settings().architecture == 90; }

inline void publish_to_warpgroups() { emulator::publish_copies(); }

template <class... Registers>
void begin_warpgroup_mmas(Registers&... /*registers*/) {
  emulator::begin_warpgroup_mmas();
}

template <bool kE4m3, bool kTransposesA = false, bool kTransposesB = false, int kTiles>
void warpgroup_mma(float (&sums)[kTiles][4], uint64_t a, uint64_t b, int adds) {
  emulator::start_warpgroup_mma(
      {&sums[0][0], kTiles, kE4m3, a, b, adds != 0, kTransposesA, kTransposesB});
}

template <int kTiles>
void warpgroup_mma_from_registers(float (&sums)[kTiles][4], const uint32_t (&a)[4], uint64_t b) {
  emulator::start_warpgroup_mma(
      {&sums[0][0], kTiles, false, 0, b, true, false, true, std::to_array(a)});
}

inline void commit_warpgroup_mmas() { emulator::commit_warpgroup_mmas(); }

template <int kPending = 0, class... Registers>
void finish_warpgroup_mmas(Registers&... /*registers*/) {
  emulator::finish_warpgroup_mmas(kPending);
}

}  // namespace samestep::cuda
