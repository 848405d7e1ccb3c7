#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/types.h"

namespace samestep {

using at::Tensor;

// A process group, and the engine's only use of torch.distributed. Every collective is built on an
// uneven all-to-all, so that we choose the order of sums, which NCCL's and Gloo's reductions would
// not allow. Any call that waits throws LostContact if a rank has gone.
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

  // Sends consecutive runs of rows, one to each rank, and receives likewise. Tensors are
  // contiguous.
  Wait start_exchange(const Tensor& rows, const Counts& sent, const Tensor& into,
                      const Counts& received) const;
  Tensor exchange(const Tensor& rows, const Counts& sent, const Counts& received) const;
  // With equally many rows for every rank.
  Tensor exchange(const Tensor& rows) const;
  // Sends one message to each rank, and returns one from each.
  std::vector<std::string> exchange(const std::vector<std::string>& messages) const;

  // Every rank's tensor, along a new first dimension.
  Tensor gather(const Tensor& own) const;
  Counts gather(int64_t own) const;

 private:
  struct Handle;

  std::shared_ptr<const Handle> handle_;
  int64_t rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace samestep
