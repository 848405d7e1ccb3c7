#include "workers/worker.h"

#include <algorithm>
#include <set>

#include "core/memory.h"
#include "core/wire.h"
#include "ops/backends.h"
#include "workers/data_plane.h"

namespace samestep {
namespace {

// The sampler's passes for each command. Replicas that share no experts run this long without
// waiting, and those that do waste fewer than this many passes when the rollout ends.
constexpr int64_t kPassesPerCommand = 8;

// Kernel sets round differently, so all ranks take the fastest that each of them can.
std::shared_ptr<const Backend> agreed_backend(const RankGroup& ranks, const RunConfig& config) {
  const Precision precision = config.precision;
  auto own = backend_on(config.device, precision);
  if (ranks.size() == 1 || !own->device().is_cpu()) return own;
  std::vector<std::string> names = backend_names();
  names.erase(names.begin(), std::ranges::find(names, own->name()));
  std::vector<std::string> common;
  for (std::string_view bytes : ranks.exchange(std::vector(ranks.size(), to_wire(names)))) {
    const auto theirs = from_wire<std::vector<std::string>>(bytes);
    if (common.empty()) common = theirs;  // Never empty again: every list ends with "portable".
    std::erase_if(common,
                  [&](const std::string& name) { return std::ranges::count(theirs, name) == 0; });
  }
  return common[0] == own->name() ? own : choose_backend(precision, {common[0]});
}

// Pads the placements of some ranks with empty ones, to cover all ranks.
std::vector<Placement> among(int64_t all, Interval ranks, std::vector<Placement> placements) {
  for (Placement& placement : placements) {
    placement.insert(placement.begin(), ranks.begin, {});
    placement.resize(all);
  }
  return placements;
}

}  // namespace

Worker::Worker(const RunConfig& config, const ModelFolder& folder, const Cluster& cluster,
               Detokenizer detokenize, Notify notify)
    : config_(config),
      folder_(folder),
      detokenize_(std::move(detokenize)),
      notify_(std::move(notify)),
      store_(cluster.store),
      meshes_(cluster),
      everyone_(meshes_.everyone()),
      backend_(agreed_backend(everyone_, config)) {
  const Interval trainers = config.parallel.trainers(cluster.ranks);
  const Interval samplers = config.parallel.samplers(cluster.ranks);
  trainers_ = meshes_.group_of([&](int64_t rank) { return trainers.contains(rank); });
  samplers_ = meshes_.group_of([&](int64_t rank) { return rank == 0 || samplers.contains(rank); });
  std::optional<Model> policy =
      config.samples_only ? std::nullopt : new_model(config.parallel.trainer, trainers);
  if (policy) {
    training_ = std::make_unique<TrainerRank>(std::move(*policy), folder, config);
  }
  if (config.teacher) {
    if (const std::optional<Mesh> mesh = meshes_.mesh(config.teacher->layout, trainers))
      teacher_.emplace(config, *mesh, backend_);
  }
  set_up_own_model();
  residency_.emplace(config, training_.get(), own_model_ ? &*own_model_ : nullptr);
  if (sampled_model() != nullptr) set_up_sampler(cluster.ranks_on_host);
}

std::optional<Model> Worker::new_model(const Layout& layout, Interval ranks) {
  const std::optional<Mesh> mesh = meshes_.mesh(layout, ranks);
  if (!mesh) return std::nullopt;
  const auto& architecture = folder_.architecture();
  return Model(architecture, backend_, *mesh,
               make_dispatcher(config_.parallel.dispatch, *mesh, backend_, architecture->experts));
}

void Worker::set_up_own_model() {
  const ParallelConfig& parallel = config_.parallel;
  const GenerationConfig& generation = config_.generation;
  const int64_t all = everyone_.size();
  const Interval samplers = parallel.samplers(all);
  const bool needs_refit = config_.sampler_has_own_model();
  if (needs_refit || config_.samples_only) own_model_ = new_model(parallel.sampler, samplers);
  if (own_model_) own_model_->quantise(generation.quantisation);
  if (needs_refit && !config_.samples_only) {
    const Architecture& architecture = *folder_.architecture();
    const Interval trainers = parallel.trainers(all);
    refit_.emplace(
        everyone_, architecture.table, config_.precision,
        among(all, trainers, Placements(architecture, parallel.trainer, trainers.size).owned),
        among(all, samplers,
              shares_of(architecture, parallel.sampler,
                        placements_of(architecture, parallel.sampler, samplers.size))));
  }
}

void Worker::set_up_sampler(int64_t ranks_on_host) {
  const GenerationConfig& generation = config_.generation;
  const AsyncConfig& async = config_.async_grpo;
  const bool keeps_cache =
      async.in_flight_weight_updates && !async.recompute_kv_cache_after_weight_updates;
  int64_t promised_bytes = 0;
  for (const Model* model : models()) {
    const bool stays = model == sampled_model() || (teacher_ && model == &teacher_->model);
    if (stays || !residency_->offloads()) promised_bytes += model->bytes_to_load();
  }
  const auto make_room = [this] { residency_->begin(Activity::kSampling); };
  make_room();  // The cache is sized by what is free then.
  sampler_.emplace(*sampled_model(), generation.limits,
                   SamplerOptions{generation.router_replay, keeps_cache, ranks_on_host,
                                  promised_bytes, make_room});
}

void Worker::begin(Activity activity) {
  const bool has_room = !residency_->offloads() && activity != Activity::kLoading &&
                        activity != Activity::kReference && activity != Activity::kTraining;
  if (sampler_ && !has_room) sampler_->release_cache();
  residency_->begin(activity);
}

Model* Worker::sampled_model() {
  if (!config_.has_sampler()) return nullptr;
  if (!refit_ && training_) return &training_->policy;
  return own_model_ ? &*own_model_ : nullptr;
}

std::vector<Model*> Worker::models() {
  std::vector<Model*> all;
  if (training_) all.push_back(&training_->policy);
  if (training_ && training_->reference) all.push_back(&*training_->reference);
  if (teacher_) all.push_back(&teacher_->model);
  if (own_model_) all.push_back(&*own_model_);
  return all;
}

Nothing Worker::load(const StateFolder& folder) {
  begin(Activity::kLoading);
  training_->load(folder.path, folder.updates);
  if (teacher_) teacher_->load();
  return {};
}

Nothing Worker::save(const StateFolder& folder) {
  begin(Activity::kSaving);
  training_->save(folder.path, folder.updates);
  return {};
}

Nothing Worker::export_adapters(const StateFolder& folder) {
  training_->export_adapters(folder.path);
  return {};
}

// A trainer that loses a sampler here goes on taking commands, so that the step can be saved.
void Worker::send_weights_to_samplers() {
  try {
    refit_->run(
        [&](size_t id) { return training_ ? training_->optimizer.weight_source(id) : Tensor(); },
        backend_->device(), sampled_model());
  } catch (const LostContact& error) {
    if (!training_ || config_.parallel.is_colocated()) throw;
    meshes_.report_lost_contact(error.what());  // That frees whoever still waits for this rank.
    throw RunError(error.what());
  }
}

Nothing Worker::refit(int64_t step) {
  begin(Activity::kRefit);
  if (training_) training_->optimizer.refit();  // First, as no lost sampler can interrupt it.
  if (refit_) send_weights_to_samplers();
  // Frozen weights are read from files. That follows the exchange, so a failure blocks no rank.
  if ((config_.lora || config_.samples_only) && own_model_ && own_model_->bytes_to_load() > 0) {
    own_model_->load(folder_.source(), EightBit::kWiden);
  }
  residency_->note_refit();
  if (sampler_) sampler_->set_version(step);
  backend_->synchronise();  // So that the time is counted as the refit's.
  if (std::exchange(has_tiles_, true)) return {};
  std::set<std::string> said;
  for (Model* model : models()) {  // They depend on the weights' format, which is known only now.
    model->find_tuned_tiles([&](const std::string& line) {
      if (said.insert(line).second) notify_(line);
    });
  }
  return {};
}

std::vector<Completion> Worker::sample(SampleCommand command) {
  if (!sampler_) return {};  // Rank 0 is in the group only as its controller.
  if (command.abandon_all) sampler_->abandon_all();
  for (const int64_t id : command.cancelled) sampler_->cancel(id);
  const bool in_step = config_.parallel.sampler.sends_tokens();
  int64_t passes = 0;
  std::vector<Completion> finished;
  const auto run_passes = [&] {
    while (passes < kPassesPerCommand && (in_step || !sampler_->idle())) {
      ++passes;
      std::ranges::move(sampler_->step(), std::back_inserter(finished));
    }
  };
  const auto submit_and_run = [&] {
    for (Request& request : command.requests) {
      request.stop.detokenize = detokenize_;
      sampler_->submit(std::move(request));
    }
    run_passes();
  };
  // A sampler that has failed is idle, but its experts are still needed.
  then_in_any_case(submit_and_run, run_passes);
  if (sampled_model()->mesh().place.tensor_rank() != 0)
    finished.clear();  // The first tensor rank returns them for all.
  return finished;
}

PassResult Worker::run_teacher(PassCommand command) {
  share_command(teacher_->model.mesh(), command);
  command.top = {training_->objective->teacher_top_k(), folder_.architecture()->vocab};
  begin(Activity::kReference);
  return teacher_->trainer.run(std::move(command));
}

PassResult Worker::run_pass(PassCommand command) {
  if (training_->optimizer.is_refit_due()) {  // Between two updates of one step.
    begin(Activity::kUpdate);
    training_->optimizer.refit();
  }
  share_command(training_->policy.mesh(), command);
  begin(command.kind == PassKind::kReferenceLogprobs ? Activity::kReference : Activity::kTraining);
  return training_->trainer.run(std::move(command));
}

double Worker::update(const UpdateCommand& command) {
  begin(Activity::kUpdate);
  const double norm = training_->trainer.update(command);
  residency_->note_update();
  return norm;
}

Nothing Worker::fetch(PassCommand command) {
  fetch_columns(*store_, command);
  fetched_ = std::move(command);
  return {};
}

Usage Worker::usage(Nothing) {
  Usage usage{backend_->peak_device_memory().value_or(peak_resident_bytes()),
              training_ ? training_->optimizer.state_bytes() : 0,
              sampler_ ? sampled_model()->weight_bytes() : 0, std::nullopt};
  for (const Model* model : models()) {
    usage.state_bytes += model->weight_bytes();
    if (model->dispatcher() == nullptr) continue;
    const Traffic more = model->dispatcher()->take_traffic();
    usage.traffic = usage.traffic.value_or(Traffic{}) + more;
  }
  return usage;
}

}  // namespace samestep
