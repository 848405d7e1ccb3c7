#include "moe/dispatcher.h"

#include <ATen/ops/tensor.h>

#include "moe/all_to_all.h"
#include "moe/hybrid_ep.h"

namespace samestep {

void Dispatcher::count_rows(const RankGroup& group, int64_t per_domain, const Counts& sent,
                            const Tensor& rows) {
  for (int64_t peer = 0; peer < group.size(); ++peer) {
    if (peer != group.rank()) traffic_.rows += sent[peer];
    if (peer / per_domain == group.rank() / per_domain) continue;
    traffic_.cross_domain_rows += sent[peer];
    traffic_.cross_domain_bytes += sent[peer] * rows.size(1) * rows.element_size();
  }
}

void Dispatcher::count_routing_data(int64_t bytes) {
  traffic_.cross_domain_bytes += bytes * (mesh_.experts.size() - mesh_.domain.size());
}

void Dispatcher::note_buffers(int64_t bytes) {
  traffic_.buffer_bytes = std::max(traffic_.buffer_bytes, bytes);
}

Tensor Dispatcher::upload(const std::vector<int64_t>& indices) const {
  return ops_->upload(at::tensor(indices));
}

std::shared_ptr<Dispatcher> make_dispatcher(const DispatchConfig& config, const Mesh& mesh,
                                            std::shared_ptr<const Backend> ops,
                                            const ExpertShape& shape) {
  if (!mesh.place.layout.sends_tokens()) return nullptr;
  if (config.kind == DispatcherKind::kAllToAll) {
    return std::make_shared<AllToAll>(mesh, std::move(ops), shape);
  }
  return std::make_shared<HybridEp>(mesh, std::move(ops), shape,
                                    config.chunk_tokens_among(mesh.experts.size()));
}

}  // namespace samestep
