#include "commands/inference.h"

#include <algorithm>

#include "ops/backends.h"
#include "rollout/sampler.h"
#include "train/passes.h"
#include "train/trainer.h"

namespace samestep {
namespace {

void check_sequences(const Architecture& model, const std::vector<Tokens>& sequences,
                     const char* noun, int64_t max_tokens) {
  for (size_t i = 0; i < sequences.size(); ++i) {
    check_sequence(model, sequences[i], max_tokens, concat(noun, " ", i));
  }
}

}  // namespace

Inference::Inference(const ModelSource& source, Precision precision, const Notify& notify,
                     const std::string& device)
    : folder_(source),
      model_(std::make_unique<Model>(folder_.architecture(), backend_on(device, precision))) {
  model_->load(folder_.source(),
               precision == Precision::kFloat32 ? EightBit::kWiden : EightBit::kKeep);
  model_->find_tuned_tiles(notify);
}

Inference::~Inference() = default;

std::vector<std::vector<float>> Inference::logprobs(const std::vector<Tokens>& sequences,
                                                    const Heartbeat& heartbeat) const {
  check_sequences(model_->architecture(), sequences, "Sequence",
                  model_->architecture().max_positions);
  std::vector<Group> groups;
  for (const Tokens& sequence : sequences) {
    Sample rest;
    rest.tokens.assign(sequence.begin() + 1, sequence.end());
    rest.turns = {{0, std::ssize(rest.tokens)}};
    groups.push_back({0, {sequence[0]}, {std::move(rest)}});
  }
  const TrainerConfig defaults;
  const Trainer trainer(*model_, defaults);
  compute_logprobs(TrainerGroup::alone(trainer), PassKind::kOldLogprobs, all_samples(groups),
                   defaults, heartbeat);
  std::vector<std::vector<float>> result(groups.size());
  for (size_t i = 0; i < groups.size(); ++i)
    result[i] = std::move(groups[i].samples[0].old_logprobs);
  return result;
}

std::vector<std::vector<Sample>> Inference::generate(const std::vector<Tokens>& prompts,
                                                     const GenerateOptions& options,
                                                     const Heartbeat& heartbeat) const {
  const int64_t max_positions = model_->architecture().max_positions;
  check_sampling(options.samples_per_prompt, options.max_new_tokens, options.filter);
  check_sequences(model_->architecture(), prompts, "Prompt", max_positions - 1);
  int64_t longest = 0;
  for (const Tokens& prompt : prompts) longest = std::max<int64_t>(longest, std::ssize(prompt));
  SamplerLimits limits;
  limits.max_sequence_tokens = longest + std::min(options.max_new_tokens, max_positions - longest);
  Sampler sampler(*model_, limits);
  const StopRule stop{folder_.stop_ids(options.stop_ids), {}, {}};
  const int64_t each = options.samples_per_prompt;
  for (int64_t index = 0; index < std::ssize(prompts); ++index) {
    sampler.submit({index, prompts[index], sample_keys(RandomKey(options.seed).child(index), each),
                    options.max_new_tokens, options.filter, stop});
  }
  std::vector<std::vector<Sample>> result(prompts.size(), std::vector<Sample>(each));
  for (int64_t done = 0; !sampler.idle();) {
    heartbeat(done, std::ssize(prompts) * each);
    for (Completion& completion : sampler.step()) {
      result[completion.request_id][completion.index] = std::move(completion.sample);
      ++done;
    }
  }
  return result;
}

void Inference::serve(Service& service, const ServeOptions& options,
                      const Detokenizer& detokenize) const {
  const int64_t max_positions = model_->architecture().max_positions;
  SamplerLimits limits;
  limits.max_sequence_tokens = options.max_tokens.value_or(max_positions);
  limits.max_batch_sequences = options.max_batch_sequences;
  limits.cache_tokens = options.cache_tokens;
  // A new request waits for the current pass, and on a CPU a full one takes many seconds.
  if (model_->backend().device().is_cpu())
    limits.max_batch_tokens = std::max<int64_t>(limits.max_batch_sequences, 256);
  if (limits.max_sequence_tokens < 2 || limits.max_sequence_tokens > max_positions) {
    throw InputError("The length limit must be from 2 to the model's max_position_embeddings, ",
                     max_positions);
  }
  Sampler sampler(*model_, limits);
  service.open(folder_, limits.max_sequence_tokens);
  while (!service.is_closed()) {
    service.feed(sampler, detokenize, /*wait_seconds=*/sampler.idle() ? 1 : 0);
    try {
      if (sampler.idle()) continue;
      for (Completion& completion : sampler.step()) service.deliver(std::move(completion));
    } catch (const std::exception& error) {
      service.fail_all(error.what());  // The sampler has dropped them, and can go on.
    }
  }
}

}  // namespace samestep
