#include <optional>

#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/chunked_scan.h"
#include "ops/cuda/decode_ops.h"

namespace samestep::cuda {
namespace {

struct ScanSplit {
  int64_t batch_rows;
  int64_t taps;
  int64_t most_stepped_rows;  // Longer trunks go to the chunked scan.

  bool operator==(const ScanSplit&) const = default;
};

bool is_trunk_alone(const SequenceTree& tree) { return tree.branch_rows.empty(); }

}  // namespace

Trunk trunk_of(const SequenceTree& tree) {
  return {tree.row, tree.trunk_rows, tree.from_slot, tree.to_slot};
}

Tensor step_trunks(const Platform& platform, const Tensor& projected, const MambaShape& shape,
                   const MambaWeights& weights, const Tensor& trunks, const Tensor& store) {
  Tensor out = platform.empty({projected.size(0), shape.inner()});
  const Tensor scratch = platform.empty({projected.size(0), shape.channels()});
  const auto values = [&](const Weight& weight) { return platform.data(weight.values); };
  platform.kernels.mamba_step(
      {shape, static_cast<int64_t>(trunks.nbytes() / sizeof(Trunk)), platform.data<Trunk>(trunks),
       platform.data(projected), values(weights.taps), values(weights.conv_bias),
       values(weights.dt_bias), values(weights.a_log), values(weights.skip), platform.data(store),
       platform.data(out), platform.data(scratch)},
      platform.stream());
  return out;
}

struct MambaPlan {
  MambaPlan(const Platform& platform, const RecurrentLayout& layout, ScanSplit split)
      : layout(layout), split(split) {
    std::vector<Trunk> stepped;
    RecurrentLayout scanned;
    for (const SequenceTree& tree : layout) {
      if (tree.trunk_rows <= split.most_stepped_rows) {
        stepped.push_back(trunk_of(tree));
      } else {
        scanned.push_back(tree);
      }
    }
    if (!stepped.empty()) trunks = platform.upload_bytes(std::as_bytes(std::span(stepped)));
    if (scanned.empty()) return;
    scan.emplace(scanned, split.batch_rows, split.taps,
                 [&](const Tensor& host) { return platform.upload(host); });
  }

  bool is_for(const RecurrentLayout& other, ScanSplit other_split) const {
    return split == other_split && layout == other;
  }

  RecurrentLayout layout;
  ScanSplit split;
  Tensor trunks;
  std::optional<ScanPlan> scan;
};

// Training and prefill use the chunked scan, and decoding uses our step kernel. With a state store,
// either one can replace the other.
Tensor CudaBackend::mamba(const Tensor& projected, const MambaShape& shape,
                          const MambaWeights& weights, const RecurrentLayout& layout,
                          const Tensor& store) const {
  const int64_t rows = projected.size(0);
  const bool scans = paths_.has(Path::kChunkedScan);
  const bool steps =
      paths_.has(Path::kMambaStep) && store.defined() &&
      platform_.accepts(supports(shape) && std::ranges::all_of(layout, is_trunk_alone));
  if (rows == 0 || (!scans && !steps))
    return Backend::mamba(projected, shape, weights, layout, store);
  const int64_t most_stepped_rows = !steps ? -1 : scans ? 1 : rows;
  const auto plan =
      mamba_plans_.find_or_make(platform_, layout, ScanSplit{rows, shape.taps, most_stepped_rows});
  const auto scan = [shape, weights, plan, store](const Tensor& x) {
    return chunked_scan(x, shape, weights, *plan->scan, store);
  };
  // The scan's own tensors are many times the size of its input.
  if (!store.defined()) return checkpoint(scan, projected);

  const c10::NoGradGuard no_gradients;
  if (!plan->trunks.defined()) return scan(projected);
  Tensor out = step_trunks(platform_, plain(projected), shape, weights, plan->trunks, store);
  if (plan->scan) out.index_copy_(0, plan->scan->rows, scan(projected));
  return out;
}

}  // namespace samestep::cuda
