#pragma once

// What this machine can do at best, measured on all threads.
namespace samestep::bench {

double fma_peak_flops();
// Of whichever instruction the kernels' BF16 forward products use.
double peak_flops();
// In bytes read each second.
double memory_bandwidth();

}  // namespace samestep::bench
