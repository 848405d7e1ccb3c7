#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/types.h"

namespace samestep {

using at::Tensor;

// A process group, and the engine's only use of torch.distributed. Any call that waits throws
// LostContact if a rank has gone.
//
// A tensor is sent by the group's backend for its device, or through the host if there is none. One
// thread at a time may use a group, and NCCL needs a rank to send all device tensors from one
// thread.
class RankGroup {
 public:
  // Blocks until an exchange is complete, both for the host and for later work on the device.
  using Wait = std::function<void()>;

  RankGroup() = default;  // This rank alone.
  explicit RankGroup(const std::string& registered_name);

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }
  // Whether this device's tensors go from one to another without the host.
  bool sends_directly(at::Device device) const;

  // Sends consecutive runs of rows, one to each rank, and receives likewise. Tensors are
  // contiguous.
  Wait start_exchange(const Tensor& rows, const Counts& sent, const Tensor& into,
                      const Counts& received) const;
  Tensor exchange(const Tensor& rows, const Counts& sent, const Counts& received) const;
  // With equally many rows for every rank.
  Tensor exchange(const Tensor& rows) const;
  // Sends one message to each rank, and returns one from each.
  std::vector<std::string> exchange(const std::vector<std::string>& messages) const;

  // An all-gather: every rank's tensor, along a new first dimension.
  Wait start_gather(const Tensor& own, const Tensor& into) const;
  Tensor gather(const Tensor& own) const;
  Counts gather(int64_t own) const;

  // Rank i gets the sum of every rank's blocks[i]. The order of addition is the library's, which
  // suits gradients. A forward pass needs the fixed one of collectives.h.
  Wait start_reduce_scatter(const Tensor& blocks, const Tensor& into) const;
  Tensor reduce_scatter(const Tensor& blocks) const;

 private:
  struct Handle;

  // Handles a lone rank and tensors that go through the host. The rest is left to `call`.
  template <class Call>
  Wait start(const Tensor& from, const Tensor& into, const Call& call) const;

  std::shared_ptr<const Handle> handle_;
  int64_t rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace samestep
