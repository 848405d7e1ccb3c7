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

constexpr size_t kSmallBytes = 256 << 10;  // Latency matters more for these than bandwidth.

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

  bool is_gloo_for(at::Device device) const {
    return group->getBackendType() == c10d::ProcessGroup::BackendType::GLOO &&
           (device.is_cpu() || !has_backend_for(device));
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group;
};

RankGroup::RankGroup(const std::string& registered_name)
    : handle_(std::make_shared<Handle>(Handle{c10d::resolve_process_group(registered_name)})),
      rank_(handle_->group->getRank()),
      size_(handle_->group->getSize()) {}

bool RankGroup::sends_directly(at::Device device) const {
  return size_ == 1 || handle_->has_backend_for(device);
}

template <class Call>
RankGroup::Wait RankGroup::start(const Tensor& from, const Tensor& into, const Call& call) const {
  TORCH_INTERNAL_ASSERT(from.is_contiguous() && into.is_contiguous());
  Tensor input = from.detach();
  Tensor output = into.detach();
  if (size_ == 1) {
    output.copy_(input.view(output.sizes()));
    return [] {};
  }
  if (!handle_->has_backend_for(input.device())) {
    const Tensor staged = recycled_tensor(output.sizes(), output.scalar_type());
    return [wait = start(input.cpu(), staged, call), staged, output] {
      wait();
      output.copy_(staged);
    };
  }
  const auto work = unless_lost([&] { return call(*handle_->group, output, input); });
  return [work, input, output] { unless_lost([&] { return work->wait(); }); };
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // Older torches lack the new names.

RankGroup::Wait RankGroup::start_exchange(const Tensor& rows, const Counts& sent,
                                          const Tensor& into, const Counts& received) const {
  return start(rows, into, [&](c10d::ProcessGroup& group, Tensor& output, Tensor& input) {
    Counts input_sizes = sent;
    Counts output_sizes = received;
    return group.alltoall_base(output, input, output_sizes, input_sizes);
  });
}

RankGroup::Wait RankGroup::start_gather(const Tensor& own, const Tensor& into) const {
  if (own.numel() == 0) return [] {};
  if (size_ > 2 && own.nbytes() <= kSmallBytes && handle_->is_gloo_for(own.device())) {
    // Gloo's own goes round a ring, a step for each rank.
    const Counts one(size_, 1);
    const Tensor copies = recycled_as(own.view({1, -1}).expand({size_, -1}), own.scalar_type());
    return start_exchange(copies, one, into.view(copies.sizes()), one);
  }
  return start(own.view(-1), into.view(-1),
               [](c10d::ProcessGroup& group, Tensor& all, Tensor& one) {
                 return group._allgather_base(all, one);
               });
}

RankGroup::Wait RankGroup::start_reduce_scatter(const Tensor& blocks, const Tensor& into) const {
  if (into.numel() == 0) return [] {};
  if (size_ > 1 && handle_->is_gloo_for(blocks.device())) {
    // Gloo's own is an all-reduce of the whole, which sends twice as much.
    const Tensor terms = recycled_beside(blocks, {size_, into.numel()}, blocks.scalar_type());
    const Counts one(size_, 1);
    return [wait = start_exchange(blocks.view(terms.sizes()), one, terms, one), terms, into] {
      wait();
      const Tensor sum = into.view(-1).copy_(terms[0]);
      for (int64_t i = 1; i < terms.size(0); ++i) sum.add_(terms[i]);
    };
  }
  return start(blocks.view(-1), into.view(-1),
               [](c10d::ProcessGroup& group, Tensor& own, Tensor& all) {
                 return group._reduce_scatter_base(own, all);
               });
}

#pragma GCC diagnostic pop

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
  Tensor all = recycled_beside(own, shape, own.scalar_type());
  start_gather(recycled_as(own, own.scalar_type()), all)();
  return all;
}

Counts RankGroup::gather(int64_t own) const { return to_vector<int64_t>(gather(at::tensor(own))); }

Tensor RankGroup::reduce_scatter(const Tensor& blocks) const {
  Tensor sum = recycled_beside(blocks, blocks.sizes().slice(1));
  start_reduce_scatter(recycled_as(blocks, at::kFloat), sum)();
  return sum;
}

}  // namespace samestep
