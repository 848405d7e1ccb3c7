#include "commands/plan/traffic.h"

#include <algorithm>
#include <cmath>

#include "train/learner.h"

namespace samestep {
namespace {

constexpr double kFloatBytes = sizeof(float);

class Crossings {
 public:
  Crossings(const Job& job, const ClusterState& state) : job_(job), state_(state) {}

  double experts() const {
    const bool again = job_.trainer_config().scoring.activation_checkpointing;
    const double forwards = 1 + extra_passes_ + (again ? 1 : 0);
    const double input = job_.config.generation.quantisation.format ? kFloatBytes : value_bytes_;
    return tokens() * model_.routed_layers() *
           (dispatched(parallel_.sampler, input, value_bytes_) +
            dispatched(parallel_.trainer, value_bytes_, value_bytes_) * forwards +
            dispatched(parallel_.trainer, kFloatBytes, kFloatBytes));
  }

  double pipeline() const {
    const Place place = job_.trainer();
    int64_t crossings = 0;  // Pairs of neighbours in a pipeline that lie in two domains.
    for (int64_t rank = place.stage_ranks(); rank < place.ranks; ++rank) {
      if (rank / domain_ranks_ != (rank - place.stage_ranks()) / domain_ranks_) ++crossings;
    }
    return tokens() / place.replicas() * crossings * model_.hidden() * kFloatBytes *
           (2 + extra_passes_);
  }

  double gradients() const {
    return over_trainers([&](const RankState& rank, ParameterId id) {
      if (!has_gradient(job_, id)) return 0.0;
      return kFloatBytes * updates() * (is_streamed(job_, rank, id) ? batch_.count : 1);
    });
  }

  double refit() const {
    const double own =
        over_trainers([&](const RankState&, ParameterId) { return value_bytes_ * updates(); });
    if (!job_.config.sampler_has_own_model()) return own;
    const RankState& sampler = state_.sampler;
    double values = 0;
    for (ParameterId id = 0; id < sampler.parameters.size(); ++id) {
      if (!model_.table.parameters[id].frozen) values += sampler.parameters[id].held;
    }
    const double domains = ceil_div(job_.trainer().ranks, domain_ranks_);
    const bool apart = !parallel_.is_colocated() && job_.ranks > domain_ranks_;
    return own + values * value_bytes_ * sampler.place.ranks * (apart ? 1 : 1 - 1 / domains);
  }

 private:
  double tokens() const {
    const RolloutConfig& rollout = job_.config.rollout;
    const Lengths lengths = longest_lengths(job_);
    return rollout.num_prompts_per_step * lengths.prompt +
           rollout.samples_per_step() * (lengths.generated - 1);
  }

  double updates() const {
    const int64_t samples = job_.config.rollout.samples_per_step();
    return ceil_div(samples, job_.config.learner.batch_size(samples));
  }

  // For one token in one layer, there and back, given the bytes of a value each way.
  double dispatched(const Layout& layout, double there, double back) const {
    return cross_domain_bytes_per_token(parallel_.dispatch.kind, model_.experts, layout, there,
                                        back);
  }

  // Every rank exchanges what it holds with its owners, who lie evenly among its fellow holders.
  template <class BytesEach>
  double over_trainers(const BytesEach& bytes_each) const {
    double bytes = 0;
    for (const RankState& rank : state_.stages) {
      const int64_t ranks = rank.place.stage_ranks();
      for (ParameterId id = 0; id < rank.parameters.size(); ++id) {
        const ParameterShare& share = rank.parameters[id];
        const double domains = std::min(share.holders, ceil_div(ranks, domain_ranks_));
        bytes += bytes_each(rank, id) * ranks * share.held * (1 - 1 / domains);
      }
    }
    return bytes;
  }

  const Job& job_;
  const ClusterState& state_;
  const Architecture& model_ = *job_.model;
  const ParallelConfig& parallel_ = job_.config.parallel;
  int64_t domain_ranks_ = std::max(
      job_.ranks_on_host, parallel_.trainer.ranks_per_domain* parallel_.trainer.expert_tensor);
  double value_bytes_ = bytes_per_value(job_.config.precision);
  PassSize batch_ = largest_micro_batch(job_, job_.trainer_config().train_mb_tokens);
  int64_t extra_passes_ = extra_passes(job_.config.learner, *job_.config.objective(),
                                       job_.config.rollout.samples_per_step());
};

}  // namespace

Parts cross_domain_bytes(const Job& job, const ClusterState& state) {
  const Crossings traffic(job, state);
  return {{"experts", std::llround(traffic.experts())},
          {"gradients", std::llround(traffic.gradients())},
          {"refit", std::llround(traffic.refit())},
          {"pipeline", std::llround(traffic.pipeline())}};
}

}  // namespace samestep
