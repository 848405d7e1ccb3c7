#include <ATen/ops/tensor.h>

#include <cstring>
#include <numbers>

#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/decode_ops.h"

namespace samestep::cuda {
namespace {

template <class T>
bool same_bytes(const std::vector<T>& a, const std::vector<T>& b) {
  static_assert(std::has_unique_object_representations_v<T>);
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

Attention arguments_of(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                       const Weight& sinks, const AttentionTasks& tasks, const Tensor& out) {
  return {.shape = shape,
          .rows = platform.list<AttentionRow>(tasks.rows),
          .runs = platform.data<KeyRun>(tasks.runs),
          .whole = platform.list<QueryTask>(tasks.whole),
          .split = platform.list<QueryTask>(tasks.split),
          .qkv = platform.data<uint16_t>(qkv),
          .out = platform.data<uint16_t>(out),
          .uses_warpgroups = platform.has_on_hopper(Path::kWarpgroupAttention),
          .sinks = platform.data(sinks.values)};
}

}  // namespace

// The plans of one batch, on the card.
struct UploadedAttention {
  UploadedAttention(const Platform& platform, const AttentionLayout& layout,
                    const AttentionOptions& options)
      : layout(layout), options(options) {
    const AttentionPlan plan(layout, options);
    tasks = {platform.upload(plan.rows), platform.upload(plan.runs), platform.upload(plan.whole),
             platform.upload(plan.split), plan.partials};
    if (options.is_cached) {
      slots = platform.upload(at::tensor(layout.slots));
      return;
    }
    const KeyPlan keys(layout, options.window);
    key_tasks = platform.upload(keys.tasks);
    key_sums = platform.upload(keys.sums);
    key_partials = keys.partials;
  }

  bool is_for(const AttentionLayout& other, const AttentionOptions& other_options) const {
    return options == other_options && same_bytes(layout.slots, other.slots) &&
           same_bytes(layout.segments, other.segments) && same_bytes(layout.tiles, other.tiles);
  }

  AttentionLayout layout;
  AttentionOptions options;
  AttentionTasks tasks;
  Tensor slots;
  Tensor key_tasks;
  Tensor key_sums;
  int64_t key_partials = 0;
};

namespace {

// Attention over a batch that holds its whole context.
struct WholeAttention {
  Attention arguments() const {
    Attention forward = arguments_of(platform, qkv, shape, sinks, plan->tasks, out);
    forward.log_sums = platform.data(log_sums);
    return forward;
  }

  Gradients operator()(const Tensor& dy) const {
    const Tensor d_out = plain(dy);
    const Tensor d_qkv = platform.empty(qkv.sizes(), at::kBFloat16);
    const Tensor overlaps = platform.empty(log_sums.sizes());
    const Tensor partials =
        platform.empty({plan->key_partials, kKeyTaskKeys, 2 * shape.kv_width()});
    platform.kernels.attend_backward(
        {arguments(), platform.list<KeyTask>(plan->key_tasks),
         platform.list<KeySum>(plan->key_sums), platform.data<uint16_t>(d_out),
         platform.data<uint16_t>(d_qkv), platform.data(overlaps), platform.data(partials)},
        platform.stream());
    if (sinks.gradient.defined())
      add_sink_gradient(sinks, log_sums.mul(std::numbers::ln2), overlaps);
    return {d_qkv};
  }

  const Platform& platform;
  std::shared_ptr<const UploadedAttention> plan;
  AttentionShape shape;
  Weight sinks;
  Tensor qkv;
  Tensor out = platform.empty({qkv.size(0), shape.query_width()}, at::kBFloat16);
  Tensor log_sums = platform.empty({qkv.size(0), shape.heads});
};

}  // namespace

Tensor attend_in_store(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                       const Weight& sinks, const AttentionTasks& tasks, const Tensor& store) {
  Tensor out = platform.empty({qkv.size(0), shape.query_width()}, at::kBFloat16);
  const Tensor partials = platform.empty({tasks.partials, partial_floats(shape)});
  Attention arguments = arguments_of(platform, qkv, shape, sinks, tasks, out);
  arguments.store = platform.data<uint16_t>(store);
  arguments.partials = platform.data(partials);
  platform.kernels.attend(arguments, platform.stream());
  return out;
}

Tensor CudaBackend::attention(const Tensor& qkv, const AttentionShape& shape,
                              const AttentionLayout& layout, const Tensor& store,
                              const Weight& sinks) const {
  if (layout.slots.empty() ||
      !platform_.takes(Path::kAttention, supports(shape, platform_.card.shared_bytes)))
    return Backend::attention(qkv, shape, layout, store, sinks);
  const bool splits = store.defined() && platform_.paths.has(Path::kSplitAttention);
  auto plan = attention_plans_.find_or_make(
      platform_, layout,
      AttentionOptions{store.defined(), shape.group(),
                       splits ? platform_.partials_per_row(std::ssize(layout.segments)) : 0,
                       shape.window});
  const Tensor x = plain_bf16(qkv);
  if (store.defined()) {
    store.flatten(1).index_copy_(0, plan->slots,
                                 x.narrow(1, shape.query_width(), shape.stored_width()));
    return attend_in_store(platform_, x, shape, sinks, plan->tasks, store);
  }
  const WholeAttention whole{platform_, std::move(plan), shape, sinks, x};
  platform_.kernels.attend(whole.arguments(), platform_.stream());
  if (!c10::GradMode::is_enabled()) return whole.out;
  if (platform_.takes(Path::kAttentionGradients,
                      backward_shared_bytes(shape) <= platform_.card.shared_bytes)) {
    return record(whole.out.detach(), {qkv}, whole);
  }
  const auto portable = [this, shape, sinks, &layout](const std::vector<Tensor>& inputs) {
    return Backend::attention(inputs[0], shape, layout, {}, sinks);
  };
  return with_gradient_of(portable, {qkv}, whole.out);
}

}  // namespace samestep::cuda
