#include <optional>

#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/chunked_scan.h"
#include "ops/cuda/decode_ops.h"

namespace samestep::cuda {
namespace {

struct ScanSharing {
  int64_t batch_rows;
  int64_t taps;
  int64_t most_stepped_rows;  // Longer trunks go to the chunked scan.

  bool operator==(const ScanSharing&) const = default;
};

bool is_trunk_alone(const Lineage& lineage) { return lineage.branch_rows.empty(); }

}  // namespace

Trunk trunk_of(const Lineage& lineage) {
  return {lineage.row, lineage.trunk_rows, lineage.from_slot, lineage.to_slot};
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
  MambaPlan(const Platform& platform, const RecurrentLayout& layout, ScanSharing sharing)
      : layout(layout), sharing(sharing) {
    std::vector<Trunk> stepped;
    RecurrentLayout scanned;
    for (const Lineage& lineage : layout) {
      if (lineage.trunk_rows <= sharing.most_stepped_rows) {
        stepped.push_back(trunk_of(lineage));
      } else {
        scanned.push_back(lineage);
      }
    }
    if (!stepped.empty()) trunks = platform.upload_bytes(std::as_bytes(std::span(stepped)));
    if (scanned.empty()) return;
    scan.emplace(scanned, sharing.batch_rows, sharing.taps,
                 [&](const Tensor& host) { return platform.upload(host); });
  }

  bool is_for(const RecurrentLayout& other, ScanSharing other_sharing) const {
    return sharing == other_sharing && layout == other;
  }

  RecurrentLayout layout;
  ScanSharing sharing;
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
  const auto plan = mamba_plans_.find_or_make(platform_, layout,
                                              ScanSharing{rows, shape.taps, most_stepped_rows});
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
