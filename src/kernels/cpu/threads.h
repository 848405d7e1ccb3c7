#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

// The kernels' wrapper of at::parallel_for. It is compiled once, with OpenMP and for the baseline
// instruction set. Denormals are flushed to zero inside every task: they are a hundred times slower
// on some CPUs, and a mode left to each thread would let results depend on who ran the task.
namespace samestep::cpu {

int64_t thread_count();

// Threads claim tasks from a counter, so tasks may differ in cost.
void run_tasks(int64_t count, c10::function_ref<void(int64_t task)> run);

// Runs every row, grouping rows into tasks that are large enough to repay a thread's overhead.
void for_each_row(int64_t rows, int64_t values_per_row, c10::function_ref<void(int64_t row)> run);

// Runs part of a task with denormals honoured, where a format's definition needs them.
void with_denormals(c10::function_ref<void()> run);

// This thread's reusable, cache-aligned buffer. The next call may move it.
float* thread_scratch(int64_t floats);

}  // namespace samestep::cpu
