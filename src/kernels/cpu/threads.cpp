#include "kernels/cpu/threads.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "core/types.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#if AT_PARALLEL_OPENMP && !defined(_OPENMP) && !defined(__clang_analyzer__)
#error "Without OpenMP, at::parallel_for would silently use one thread."
#endif

namespace samestep::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
#endif

class DenormalMode {
 public:
  explicit DenormalMode(bool flush) {
    set_float_mode(flush ? saved_ | kFlushBits : saved_ & ~kFlushBits);
  }
  DenormalMode(const DenormalMode&) = delete;
  DenormalMode& operator=(const DenormalMode&) = delete;
  ~DenormalMode() { set_float_mode(saved_); }

 private:
  uint64_t saved_ = float_mode();
};

}  // namespace

int64_t thread_count() { return at::get_num_threads(); }

void run_tasks(int64_t count, c10::function_ref<void(int64_t)> run) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min(count, thread_count()), 1, [&](int64_t, int64_t) {
    const DenormalMode mode(/*flush=*/true);
    for (int64_t task = next++; task < count; task = next++) run(task);
  });
}

void for_each_row(int64_t rows, int64_t values_per_row, c10::function_ref<void(int64_t)> run) {
  constexpr int64_t kValuesPerTask = 16384;
  const int64_t rows_per_task = ceil_div(kValuesPerTask, std::max<int64_t>(values_per_row, 1));
  run_tasks(ceil_div(rows, rows_per_task), [&](int64_t task) {
    const int64_t end = std::min(rows, (task + 1) * rows_per_task);
    for (int64_t row = task * rows_per_task; row < end; ++row) run(row);
  });
}

void with_denormals(c10::function_ref<void()> run) {
  const DenormalMode mode(/*flush=*/false);
  run();
}

float* thread_scratch(int64_t floats) {
  constexpr size_t kCacheLine = 64;
  thread_local std::vector<float> buffer;
  const size_t needed = floats + kCacheLine;
  if (buffer.size() < needed) buffer = std::vector<float>(needed + needed / 4);
  void* start = buffer.data();
  size_t space = buffer.size() * sizeof(float);
  return static_cast<float*>(std::align(kCacheLine, floats * sizeof(float), start, space));
}

}  // namespace samestep::cpu
