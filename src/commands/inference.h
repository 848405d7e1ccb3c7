#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/precision.h"
#include "kernels/arguments.h"
#include "model/files/model_folder.h"
#include "objectives/sample.h"
#include "rollout/service.h"

namespace samestep {

class Model;

struct GenerateOptions {
  int64_t samples_per_prompt = 1;
  int64_t max_new_tokens = 16;
  SamplingFilter filter;
  int64_t seed = 0;
  Tokens stop_ids;  // Besides the model's own.
};

struct ServeOptions {
  std::optional<int64_t> max_tokens;  // Of a prompt with its reply. Unset: the model's limit.
  int64_t max_batch_sequences = 256;
  std::optional<int64_t> cache_tokens;
};

// A model outside a run, through the same two paths as inside one. Threads may share it.
class Inference {
 public:
  // 8-bit weights stay as they are, unless the precision is FP32, which rounds nothing.
  Inference(const ModelSource& source, Precision precision, const Notify& notify,
            const std::string& device = "cpu");
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference();

  // The trainer's forward: for each sequence, the logprobs of all its tokens but the first.
  std::vector<std::vector<float>> logprobs(const std::vector<Tokens>& sequences,
                                           const Heartbeat& heartbeat) const;
  // The sampler's path: for each prompt, its samples.
  std::vector<std::vector<Sample>> generate(const std::vector<Tokens>& prompts,
                                            const GenerateOptions& options,
                                            const Heartbeat& heartbeat) const;
  // Answers the service's requests until it is closed.
  void serve(Service& service, const ServeOptions& options, const Detokenizer& detokenize) const;

 private:
  ModelFolder folder_;
  std::unique_ptr<Model> model_;
};

}  // namespace samestep
