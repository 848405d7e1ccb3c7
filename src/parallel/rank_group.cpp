#include "parallel/rank_group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cstring>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "core/error.h"
#include "ops/buffers.h"
#include "ops/weight.h"

namespace samestep {
namespace {

// Gloo finds a broken link while it waits, and NCCL when it is next asked to send.
template <class Call>
auto unless_lost(const Call& call) {
  try {
    return call();
  } catch (const std::exception& error) {
    throw LostContact(error.what());
  }
}

}  // namespace

struct RankGroup::Handle {
  bool has_backend_for(at::Device device) const {
    return device.is_cpu() ||
           std::ranges::count(group->getDeviceTypes(), device.type(), &at::Device::type) > 0;
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group;
};

RankGroup::RankGroup(const std::string& registered_name)
    : handle_(std::make_shared<Handle>(Handle{c10d::resolve_process_group(registered_name)})),
      rank_(handle_->group->getRank()),
      size_(handle_->group->getSize()) {}

RankGroup::Wait RankGroup::start_exchange(const Tensor& rows, const Counts& sent,
                                          const Tensor& into, const Counts& received) const {
  TORCH_INTERNAL_ASSERT(rows.is_contiguous() && into.is_contiguous());
  Tensor input = rows.detach();
  Tensor output = into.detach();
  if (size_ == 1) {
    output.copy_(input);
    return [] {};
  }
  if (!handle_->has_backend_for(input.device())) {
    const Tensor staged = recycled_tensor(output.sizes(), output.scalar_type());
    return [wait = start_exchange(input.cpu(), sent, staged, received), staged, output] {
      wait();
      output.copy_(staged);
    };
  }
  Counts input_sizes = sent;
  Counts output_sizes = received;
  const auto work = unless_lost([&] {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // Older torches lack the new name.
    return handle_->group->alltoall_base(output, input, output_sizes, input_sizes);
#pragma GCC diagnostic pop
  });
  return [work] { unless_lost([&] { return work->wait(); }); };
}

Tensor RankGroup::exchange(const Tensor& rows, const Counts& sent, const Counts& received) const {
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = total(received);
  Tensor into = recycled_beside(rows, shape, rows.scalar_type());
  start_exchange(rows, sent, into, received)();
  return into;
}

Tensor RankGroup::exchange(const Tensor& rows) const {
  const Counts even(size_, rows.size(0) / size_);
  return exchange(rows, even, even);
}

std::vector<std::string> RankGroup::exchange(const std::vector<std::string>& messages) const {
  Counts sent;
  for (const std::string& message : messages) sent.push_back(std::ssize(message));
  const Counts received = to_vector<int64_t>(exchange(at::tensor(sent)));
  const Tensor out = at::empty({total(sent)}, at::kByte);
  auto* end = static_cast<char*>(out.data_ptr());
  for (const std::string& message : messages) end += message.copy(end, message.size());

  const Tensor in = exchange(out, sent, received);
  const auto* next = static_cast<const char*>(in.data_ptr());
  std::vector<std::string> replies;
  for (const int64_t size : received) replies.emplace_back(std::exchange(next, next + size), size);
  return replies;
}

Tensor RankGroup::gather(const Tensor& own) const {
  std::vector<int64_t> shape = own.sizes().vec();
  shape.insert(shape.begin(), size_);
  return exchange(recycled_as(own.unsqueeze(0).expand(shape), own.scalar_type()));
}

Counts RankGroup::gather(int64_t own) const {
  return to_vector<int64_t>(exchange(at::tensor(Counts(size_, own))));
}

}  // namespace samestep
