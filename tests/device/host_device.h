#pragma once

#include <ATen/core/function_schema.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <functional>

// A second device for tests, whose memory is the host's. Linking it in registers it as torch's
// PrivateUse1. It computes with the CPU's kernels, but refuses operands from two devices as CUDA
// does, and counts the calls at which CUDA would make the host wait.
namespace samestep::host_device {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only a negative index throws.
inline const at::Device kDevice(c10::DeviceType::PrivateUse1, 0);
constexpr int64_t kMemoryBytes = 256 << 20;

struct Counts {
  int64_t launches = 0;  // Of ATen's operators, views aside.
  int64_t synchronisations = 0;
  int64_t allocated_bytes = 0;
  int64_t tf32_products = 0;  // FP32 products that CUDA would round, were TF32 turned on.
  int64_t transfers = 0;      // Copies from or to the host.
  const void* last_transferred = nullptr;  // The address on the device.
  int64_t unrepeatable = 0;                // Operators that CUDA runs with atomics on floats.
};

Counts counts();

// From then on a new tensor's data_ptr is an address that faults, as a card's does on the host.
void seal_memory();

// In place of kMemoryBytes.
void set_memory_bytes(int64_t bytes);

class Observer {
 public:
  using Values = c10::ArrayRef<c10::IValue>;

  virtual ~Observer() = default;
  virtual void allocated(const void* data, int64_t bytes) = 0;
  virtual void freed(const void* data) = 0;
  // One of these two follows each launch that Counts has.
  virtual void copied(const at::Tensor& from, const at::Tensor& to) = 0;
  virtual void ran(const c10::FunctionSchema& schema, Values arguments, Values results) = 0;
};

// Null for none.
void set_observer(Observer* observer);
Observer* observer();

// As a CUDA graph does, the function that this returns runs the work's operators again on the same
// addresses. It keeps the memory that the work allocated and no other, and the work may neither
// wait nor copy to or from the host.
std::function<void()> capture(const std::function<void()>& work);
// Adds another launch to this thread's capture.
void add_to_capture(std::function<void()> launch);

}  // namespace samestep::host_device
