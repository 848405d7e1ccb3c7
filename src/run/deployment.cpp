#include "run/deployment.h"

namespace samestep {
namespace {

// Each replica's goes to its first rank.
std::vector<PassCommand> by_rank(const Place& place, std::vector<PassCommand> by_replica) {
  std::vector<PassCommand> commands(place.ranks);
  for (int64_t replica = 0; replica < place.replicas(); ++replica)
    commands[replica * place.replica_ranks()] = std::move(by_replica[replica]);
  return commands;
}

}  // namespace

Deployment::Deployment(const RunConfig& config, const ModelFolder& folder, const Edge& edge)
    : run_config_(config),
      config_(config.parallel),
      worker_(config, folder, edge.cluster, edge.detokenize,
              [&edge](const std::string& text) { edge.observer->on_notice(text); }),
      trainers_(worker_, worker_.trainers()),
      pool_(config_.is_colocated() ? trainers_ : samplers_.emplace(worker_, worker_.samplers()),
            {config_.sampler, config_.samplers(edge.cluster.ranks).size}) {
  if (edge.cluster.store != nullptr) data_plane_.emplace(*edge.cluster.store);
}

std::vector<PassResult> Deployment::run_pass(std::vector<PassCommand> by_rank) {
  if (!data_plane_) return trainers_.run(&Worker::run_pass, std::move(by_rank));
  data_plane_->replace_columns(by_rank);
  trainers_.run(&Worker::fetch, std::move(by_rank));
  return trainers_.run_all(&Worker::run_fetched);
}

TrainerGroup Deployment::trainers() {
  const Place place{config_.trainer, trainers_.ranks()};
  const auto run = [this, place](std::vector<PassCommand> by_replica) {
    return run_pass(by_rank(place, std::move(by_replica)));
  };
  return {place, run, [this](const UpdateCommand& command) {
            return trainers_.run_all(&Worker::update, command)[0];
          }};
}

TrainerGroup Deployment::teachers() {
  if (!run_config_.teacher) return {};
  const Place place{run_config_.teacher->layout, trainers_.ranks()};
  const auto run = [this, place](std::vector<PassCommand> by_replica) {
    return trainers_.run(&Worker::run_teacher, by_rank(place, std::move(by_replica)));
  };
  return {place, run, {}};
}

Learner Deployment::learner(int64_t step) {
  return {trainers(),
          run_config_.learner,
          run_config_.objective(),
          step,
          run_config_.rollout.samples_per_step(),
          teachers()};
}

std::vector<uint64_t> Deployment::checksums(const std::vector<std::string>& paths) {
  std::vector<std::vector<std::string>> shares(trainers_.ranks());
  for (size_t i = 0; i < paths.size(); ++i) shares[i % shares.size()].push_back(paths[i]);
  const auto by_rank = trainers_.run(&Worker::checksums, shares);
  std::vector<uint64_t> sums(paths.size());
  for (size_t i = 0; i < paths.size(); ++i) sums[i] = by_rank[i % shares.size()][i / shares.size()];
  return sums;
}

CheckpointHooks Deployment::checkpoint_hooks(const Edge& edge, bool has_adapters) {
  const auto load = [this](const std::filesystem::path& folder, int64_t updates) {
    trainers_.run_all(&Worker::load, {folder, updates});
  };
  const auto save = [this, has_adapters](const std::filesystem::path& folder, int64_t updates) {
    trainers_.run_all(&Worker::save, {folder, updates});
    if (has_adapters) trainers_.run_all(&Worker::export_adapters, {folder});
  };
  return {.ranks = trainers_.ranks(),
          .load = load,
          .save = save,
          .checksums = std::bind_front(&Deployment::checksums, this),
          .save_tokenizer = edge.save_tokenizer,
          .provenance = edge.provenance,
          .notify = std::bind_front(&Observer::on_notice, edge.observer)};
}

Generator& Deployment::sampling() {
  if (!samplers_ && trainers_.ranks() == 1) return worker_.sampler();
  return pool_;
}

void Deployment::refit(int64_t step) {
  const auto on_trainers = [&] { return trainers_.run_all(&Worker::refit, step)[0]; };
  if (!samplers_) {
    on_trainers();
    return;
  }
  samplers_->run(&Worker::refit, Counts(samplers_->ranks(), step), on_trainers);
  samplers_usage_ = samplers_->run(&Worker::usage, std::vector<Nothing>(samplers_->ranks()),
                                   [] { return Usage(); });
}

std::vector<Usage> Deployment::usage() {
  std::vector<Usage> all = trainers_.run_all(&Worker::usage);
  all.insert(all.end(), samplers_usage_.begin(), samplers_usage_.end());
  return all;
}

}  // namespace samestep
