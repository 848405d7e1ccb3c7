// The test device as a library, which Python's tests load into their ranks.

#include "host_device.h"

extern "C" {

__attribute__((visibility("default"))) void seal_memory() { samestep::host_device::seal_memory(); }

__attribute__((visibility("default"))) void set_memory_bytes(int64_t bytes) {
  samestep::host_device::set_memory_bytes(bytes);
}

__attribute__((visibility("default"))) int64_t count_launches() {
  return samestep::host_device::counts().launches;
}
}
