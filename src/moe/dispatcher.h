#pragma once

#include <functional>
#include <memory>

#include "moe/dispatch_config.h"
#include "ops/backend.h"
#include "parallel/mesh.h"

namespace samestep {

// One MoE layer's input on one rank, after routing.
struct RoutedTokens {
  Tensor x;
  Routes routes;
  // Backend::experts on the experts that this rank holds.
  std::function<Tensor(const Tensor& rows, const Routes& routes)> run_experts;
  WeightFormat format;      // Of their weights.
  int64_t padded_rows = 0;  // The same on all ranks, and none has more rows.

  // Rows travel in 16 bits where the experts would round them to that anyway.
  at::ScalarType input_type() const {
    return format == WeightFormat::kBfloat16 ? at::kBFloat16 : at::kFloat;
  }
  at::ScalarType output_type() const { return stored_type(format_of(precision_of(format))); }
};

// Expert parallelism's dispatch and combine: sends tokens to the ranks that hold their experts, and
// returns the weighted sums, bit-identical to a single rank's. Every rank of the expert group makes
// every call, forward and backward, even with no token. It must outlive the backward pass.
class Dispatcher {
 public:
  Dispatcher(Mesh mesh, std::shared_ptr<const Backend> ops, const ExpertShape& shape)
      : mesh_(std::move(mesh)), ops_(std::move(ops)), shape_(shape) {}
  virtual ~Dispatcher() = default;

  virtual Tensor run(const RoutedTokens& layer) = 0;
  // A bound on every rank's rows, if `run` needs one. Ranks call it together, once for a pass.
  virtual int64_t agree_on_rows(int64_t own) const { return own; }

  // Whether a CUDA graph can replay it.
  virtual bool has_fixed_messages() const { return false; }

  // For a replay, which counts nothing by itself.
  void add_traffic(const Traffic& more) { traffic_ = traffic_ + more; }
  // The traffic since the last call.
  Traffic take_traffic() { return std::exchange(traffic_, {}); }

 protected:
  // Counts the rows of a message to the ranks of `group`, of which `per_domain` share a domain.
  void count_rows(const RankGroup& group, int64_t per_domain, const Counts& sent,
                  const Tensor& rows);
  // Counts a message of this size to every rank of the expert group.
  void count_routing_data(int64_t bytes);
  void note_buffers(int64_t bytes);
  // Copies indices that the host has planned to the device.
  Tensor upload(const std::vector<int64_t>& indices) const;

  Mesh mesh_;
  std::shared_ptr<const Backend> ops_;
  ExpertShape shape_;

 private:
  Traffic traffic_;
};

// Null if no token has to travel.
std::shared_ptr<Dispatcher> make_dispatcher(const DispatchConfig& config, const Mesh& mesh,
                                            std::shared_ptr<const Backend> ops,
                                            const ExpertShape& shape);

}  // namespace samestep
