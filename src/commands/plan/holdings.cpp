#include "commands/plan/holdings.h"

#include "commands/plan/activations.h"

namespace samestep {

int64_t sum_of(const Parts& parts) {
  int64_t sum = 0;
  for (const auto& [name, bytes] : parts) sum += bytes;
  return sum;
}

Parts operator+(Parts parts, const Parts& more) {
  for (const auto& [name, bytes] : more) parts[name] += bytes;
  std::erase_if(parts, [](const auto& part) { return part.second == 0; });
  return parts;
}

Holdings::Holdings(const Job& job, const RankState& trainer, const RankState& sampler, bool trains)
    : job_(job), trains_(trains) {
  const bool samples = job.samples_on(trains);
  std::vector<Place> places;
  if (samples) places.push_back(sampler.place);
  if (trains) places.push_back(trainer.place);
  if (trains && job.teacher) places.push_back(job.teacher->place);
  fixed_ = {{"runtime", job.facts.runtime_bytes},
            {"communicators", communicator_bytes(job, places)},
            {"decode_graphs", samples ? decode_graph_bytes(job, sampler) : 0}};
  if (samples && job.config.sampler_has_own_model())
    parts_[Holding::kSamplerWeights] = {{"sampler_weights", sampling_weight_bytes(job, sampler)}};
  if (!trains) return;
  if (job.teacher) fixed_["teacher"] = sampling_weight_bytes(job.of_teacher(), *job.teacher);
  const int64_t weights = training_weight_bytes(job, trainer);
  parts_[Holding::kWeights] = {{"weights", weights}};
  if (job.config.has_reference_model()) parts_[Holding::kReference] = {{"reference", weights}};
  parts_[Holding::kGradients] = {{"gradients", gradient_bytes(job, trainer)}};
  parts_[Holding::kOptimizer] = {{"masters", master_bytes(job, trainer)},
                                 {"moments", moment_bytes(job, trainer)}};
  int64_t held = 0;
  for (const auto& [holding, parts] : parts_) held += sum_of(parts);
  std::optional<int64_t> room = job.on_cpu() ? std::nullopt : job.facts.memory_bytes_per_rank;
  if (room) *room -= job.facts.runtime_bytes;
  offloads_ = offloads(job.config, held, room);
}

// A CPU has nowhere to copy to, and gains only by what is dropped.
bool Holdings::is_there(Holding holding, Activity activity) const {
  const bool is_dropped =
      holding == Holding::kSamplerWeights && can_drop_sampler_weights(job_.config);
  return !trains_ || (job_.on_cpu() && !is_dropped) ||
         is_resident(holding, activity, job_.config, offloads_);
}

bool Holdings::leaves(Holding holding) const {
  return !is_there(holding, Activity::kSampling) || !is_there(holding, Activity::kTraining);
}

Parts Holdings::lasting() const {
  Parts all = Parts() + fixed_;
  for (const auto& [holding, parts] : parts_) {
    if (!leaves(holding)) all = all + parts;
  }
  return all;
}

Parts Holdings::visiting(Activity activity) const {
  Parts all;
  for (const auto& [holding, parts] : parts_) {
    if (leaves(holding) && is_there(holding, activity)) all = all + parts;
  }
  return all;
}

int64_t Holdings::bytes_if_copied(Holding holding) const {
  const bool is_dropped = holding == Holding::kGradients || (holding == Holding::kSamplerWeights &&
                                                             can_drop_sampler_weights(job_.config));
  const bool samples = job_.config.parallel.is_colocated();
  if (!parts_.contains(holding) || !leaves(holding) || is_dropped) return 0;
  return holding == Holding::kWeights && !samples ? 0 : sum_of(parts_.at(holding));
}

int64_t Holdings::host_bytes() const {
  int64_t bytes = 0;
  for (const auto& [holding, parts] : parts_) bytes += bytes_if_copied(holding);
  return bytes;
}

double Holdings::copied_bytes(double updates) const {
  return 2 * (updates * bytes_if_copied(Holding::kOptimizer) + bytes_if_copied(Holding::kWeights) +
              bytes_if_copied(Holding::kSamplerWeights)) +
         bytes_if_copied(Holding::kReference);
}

}  // namespace samestep
