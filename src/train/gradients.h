#pragma once

#include <array>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "model/model.h"
#include "parallel/transfers.h"
#include "train/config.h"

namespace samestep {

bool has_gradient(const Parameter& parameter, const OptimizerConfig& config);

// By parameter, what each rank holds of the weights, has of its domain's, and owns of the masters.
struct Placements {
  Placements(const Architecture& model, const Layout& layout, int64_t ranks);

  std::vector<Placement> held;
  std::vector<Placement> shares;
  std::vector<Placement> owned;
};

// Allocates a model's gradient buffers, and reduces them to the ranks that own the masters.
//
// A gradient goes first to its domain's shares, in every micro-batch, so one buffer of a unit's
// size serves all units. With defer_grad_sync it accumulates whole, and goes once an update. Shares
// cross between domains once an update. Both steps are reduce-scatters, a unit at a time, which
// overlap with the backward pass of the next.
class Gradients {
 public:
  Gradients(Model& model, const OptimizerConfig& config, const Placements& placements);

  // Flat. Undefined if the parameter is frozen.
  const Tensor& owned(ParameterId id) const { return owned_[id]; }
  std::vector<Tensor> tensors() const;

  // Every rank of the pipeline stage calls this after the backward pass of one of Shard::units, and
  // `wait` after the whole pass. `is_last` is a hint that an update follows this micro-batch.
  void reduce_unit(size_t unit, bool is_last);
  void wait();
  // Every rank calls this before an update.
  void reduce_rest();

 private:
  using Transfers = std::array<std::vector<Transfer>, 2>;  // Of dense weights, and of experts.
  struct Bucket {
    Transfers in_domain;
    Transfers across;
    bool is_due = false;  // It has terms that have not reached their owners.
  };

  Tensor new_buffer(int64_t values);
  // Returns the buffer of the rank's share.
  Tensor send_to_owners(ParameterId id, const Placements& placements, Bucket& bucket);
  void send_to_shares(std::span<const Tensor> shares);
  RankGroup::Wait start(const Transfers& transfers, RankGroup CopyGroups::* group) const;
  void start_across(Bucket& bucket);
  void wait_in_domain();

  Model& model_;
  bool defers_;
  std::vector<Tensor> owned_;
  std::vector<Tensor> buffers_;
  std::deque<Move> moves_;
  std::vector<Bucket> buckets_;  // By unit.
  // Of what tensor ranks or stages also have copies, such as norms. Each list is one all-to-all.
  std::vector<std::vector<Transfer>> irregular_;
  RankGroup::Wait in_domain_;
  RankGroup::Wait across_;
  std::optional<size_t> next_across_;  // The unit that goes on once `in_domain_` is done.
};

}  // namespace samestep
