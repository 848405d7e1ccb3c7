#include "commands/plan/job.h"

#include <algorithm>
#include <vector>

#include "train/packing.h"

namespace samestep {
namespace {

// Packing takes time with the square of the samples. With more, the budget is filled anyway.
constexpr int64_t kMostSamplesToPack = 256;

int64_t samples_per_update(const RunConfig& config) {
  const int64_t samples = config.rollout.samples_per_step();
  return std::min(samples, config.learner.batch_size(samples));
}

int64_t generated_after(const Job& job, int64_t prompt) {
  const GenerationConfig& generation = job.config.generation;
  const int64_t room = generation.limits.max_sequence_tokens - prompt;
  return job.facts.episodes ? room : std::min(room, generation.max_new_tokens);
}

// Samples that all run to their limit leave gaps that no shorter one fills.
int64_t rows_when_packed(const Job& job, int64_t prompt, int64_t budget) {
  const int64_t group_size = job.config.rollout.num_generations_per_prompt;
  const int64_t count = samples_per_update(job.config);
  const std::vector<Group> groups(ceil_div(count, group_size), Group{0, Tokens(prompt), {}});
  Sample sample;
  sample.tokens.resize(generated_after(job, prompt));
  std::vector<SampleRef> samples(count);
  for (int64_t i = 0; i < count; ++i) samples[i] = {&groups[i / group_size], &sample};
  const Place place = job.trainer();
  const auto batches = pack_evenly(samples, budget, place.replicas() * place.layout.pipeline);
  return rows_of(std::ranges::max(batches, {}, rows_of));
}

}  // namespace

Place Job::trainer(int64_t stage) const {
  const Place first{config.parallel.trainer, config.parallel.trainers(ranks).size};
  return first.of((stage + 1) * first.stage_ranks() - 1);
}

Place Job::sampler() const {
  const int64_t count = config.parallel.samplers(ranks).size;
  return {config.parallel.sampler, count, count - 1};
}

Job Job::of_teacher() const {
  Job job = *this;
  job.model = teacher_model;
  job.config.parallel.trainer = config.teacher->layout;
  job.config.parallel.dispatch = {};
  job.config.generation.quantisation = config.teacher->quantisation;
  return job;
}

Lengths longest_lengths(const Job& job) {
  const int64_t limit = job.config.generation.limits.max_sequence_tokens;
  if (!job.config.has_sampler()) {  // A row's samples may share no prompt, and stay together.
    const int64_t longest = std::max<int64_t>(job.facts.longest_prompt_tokens.value_or(limit), 3);
    return {1, longest - 1, longest * job.config.rollout.num_generations_per_prompt};
  }
  const int64_t longest = std::min(job.facts.longest_prompt_tokens.value_or(limit), limit - 1);
  const int64_t shortest = std::min(job.facts.shortest_prompt_tokens, longest);
  // A prompt counts once and a sample many times, so the prompt takes only what samples cannot.
  const int64_t prompt = std::min(limit - generated_after(job, shortest), longest);
  return {prompt, generated_after(job, prompt), longest + generated_after(job, longest)};
}

PassSize largest_micro_batch(const Job& job, int64_t budget) {
  const auto [prompt, generated, sequence] = longest_lengths(job);
  const Place place = job.trainer();
  const int64_t samples = samples_per_update(job.config);
  const int64_t group_size = job.config.rollout.num_generations_per_prompt;
  const auto rows_for = [&](int64_t count) {
    return count * generated + ceil_div(count, group_size) * prompt;
  };
  const int64_t share = rows_for(ceil_div(samples, place.replicas() * place.layout.pipeline));
  int64_t rows = std::max(std::min(budget, share), sequence);
  if (job.config.generation.ignore_eos && !job.facts.episodes && job.facts.longest_prompt_tokens &&
      samples <= kMostSamplesToPack) {
    rows = std::max(
        {rows_when_packed(job, prompt, budget), sequence,
         rows_when_packed(job, std::min(job.facts.shortest_prompt_tokens, prompt), budget)});
  }
  const int64_t together = ceil_div(rows * group_size, rows_for(group_size));
  return {rows, std::min(rows, together * generated),
          round_up(ceil_div(rows_for(ceil_div(samples, place.replicas())), rows),
                   place.layout.pipeline)};
}

}  // namespace samestep
