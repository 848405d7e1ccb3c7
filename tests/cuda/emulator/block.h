#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

// What the emulated intrinsics and instructions are made of.
namespace samestep::emulator {

constexpr int kLanes = 32;
constexpr int kPoison = 0xFF;  // A NaN in every floating-point format, and -1 in integers.

struct Dim3 {
  constexpr Dim3(int64_t x = 1, int64_t y = 1, int64_t z = 1) noexcept : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

// Of the running thread.
struct Coordinates {
  Dim3 thread, block, block_size, grid_size;
  int lane = 0;
};

inline Coordinates coordinates;

void run_grid(Dim3 grid, Dim3 block, size_t shared_bytes, const std::function<void()>& thread);

// Ends the launch, which throws a Fault.
[[noreturn]] void fail(const char* reason);

// Every thread of the block must call it, from the same line. Returns how many voted.
int meet_block(int line, bool vote);

// Lets other threads run, until one of them wakes all that sleep.
void sleep_until_woken();
void wake_sleepers();

// Whether this thread has waited for earlier kernels, since that was last asked.
void note_wait();
bool take_wait();

// Each lane's operands, or null for those that take no part.
using LaneOperands = std::array<void*, kLanes>;
using WarpOperation = void (*)(const LaneOperands& operands);
// Waits for the lanes of the mask that have not exited. The last to come does the operation.
void meet_warp(uint32_t mask, WarpOperation operation, void* operands);

void* dynamic_shared_memory();
void* static_shared_memory(const void* key, size_t bytes);
// Fails unless the bytes lie in shared memory, and are aligned to their number.
void check_shared(const void* address, size_t bytes);

// The destination is poisoned at once, and gets its bytes only when they are waited for.
void start_copy(void* to, const void* bytes, size_t count);
void commit_copies();
void wait_for_copies(int pending_groups);
void publish_copies();
// Whether a thread came to the latest barrier with copies that had landed since it last published.
bool has_unpublished_copies();

}  // namespace samestep::emulator
