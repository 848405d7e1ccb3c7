#include "ops/backend.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "core/processor.h"
#include "ops/buffers.h"
#include "ops/decode_buffers.h"
#include "ops/tuning/tile_table.h"

// What all backends share, written on torch's device-neutral interfaces. The ops are in portable/.
namespace samestep {
namespace {

constexpr auto kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);

// CUDA's allocator is not initialised for a device until a tensor is allocated there.
c10::DeviceAllocator& allocator_of(const Backend& ops) {
  at::empty({1}, ops.device());
  return *c10::getDeviceAllocator(ops.device().type());
}

}  // namespace

std::string Backend::device_name() const {
  return device_.is_cpu() ? processor_name() : c10::DeviceTypeName(device_.type());
}

// From memory that is not pinned, CUDA may wait for its stream before it copies.
Tensor Backend::upload(const Tensor& host) const {
  if (device_.is_cpu()) return host;
  const c10::DeviceGuard on_device(device_);  // Or pinning may open a context on card 0.
  return (device_.is_cuda() ? host.pin_memory() : host)
      .to(device_, host.scalar_type(), /*non_blocking=*/true);
}

void Backend::synchronise() const {
  if (device_.is_cpu()) return;
  c10::impl::getDeviceGuardImpl(device_.type())->synchronizeDevice(device_.index());
}

std::optional<int64_t> Backend::free_device_memory() const {
  if (device_.is_cpu()) return std::nullopt;
  c10::DeviceAllocator& allocator = allocator_of(*this);
  const auto stats = allocator.getDeviceStats(device_.index());
  const int64_t idle =
      stats.reserved_bytes[kAllPools].current - stats.allocated_bytes[kAllPools].current;
  return static_cast<int64_t>(allocator.getMemoryInfo(device_.index()).first) + idle;
}

std::optional<int64_t> Backend::peak_device_memory() const {
  if (device_.is_cpu()) return std::nullopt;
  return allocator_of(*this).getDeviceStats(device_.index()).allocated_bytes[kAllPools].peak;
}

void Backend::reset_peak_device_memory() const {
  allocator_of(*this).resetPeakStats(device_.index());
}

Tensor Backend::new_store(at::IntArrayRef shape, at::ScalarType type) const {
  return at::empty(shape, at::device(device_).dtype(type));
}

void Backend::release_store(const Tensor& store) const { release_storage(store); }

void Backend::reclaim_store(const Tensor& store) const { reclaim_storage(store); }

void Backend::release_cached_memory() const {
  if (device_.is_cpu()) return;
  const c10::DeviceGuard on_device(device_);
  allocator_of(*this).emptyCache();
}

ExpertTiles Backend::default_tiles(const ExpertShape& shape, WeightFormat /*format*/,
                                   int64_t tokens) const {
  return samestep::default_tiles(shape, tokens);
}

void Backend::pack_as(const Tensor& master, WeightFormat format, Weight& weight) const {
  if (is_quantised(format)) return pack(quantise(master, format), weight);
  pack(master, precision_of(format), weight);
}

std::unique_ptr<DecodeBuffers> Backend::new_decode_buffers(const DecodeLimits& /*limits*/) const {
  return nullptr;
}

double Backend::total_of_squares(std::span<const Tensor> tensors) const {
  if (device_.is_cpu() || tensors.empty()) {
    double total = 0;
    for (const Tensor& values : tensors) total += sum_of_squares(values);
    return total;
  }
  // A norm needs no temporary as large as its tensor.
  std::vector<Tensor> norms;
  norms.reserve(tensors.size());
  for (const Tensor& values : tensors) norms.push_back(at::linalg_vector_norm(values));
  return at::stack(norms).to(at::kDouble).square().sum().item<double>();
}

}  // namespace samestep
