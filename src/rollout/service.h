#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "model/files/model_folder.h"
#include "rollout/request.h"

namespace samestep {

// Requests from other threads, such as a server's, on their way to a sampler and back. The engine's
// thread feeds them in between its passes, where they share batches with whatever else it samples.
class Service {
 public:
  struct Query {
    Tokens prompt;
    int64_t samples = 1;
    int64_t max_new_tokens = 1;
    SamplingFilter filter;
    std::optional<int64_t> seed;  // Without one it gets a random stream of its own.
    Tokens stop_ids;              // Besides the model's own.
    std::vector<std::string> stop_strings;
    bool ignore_eos = false;
    bool streams = false;
  };

  // What is new in one sample, or why a whole request failed.
  struct Update {
    int64_t request = 0;
    int64_t index = 0;
    Tokens tokens = {};
    std::vector<float> logprobs = {};
    std::optional<Finish> finish = {};
    std::string error = {};
  };

  Service(int64_t max_samples, int64_t seed) : max_samples_(max_samples), key_(seed) {}

  // For clients. It gives no id if there would be too many unfinished samples.
  std::optional<int64_t> submit(Query query);
  void cancel(int64_t request);
  std::vector<Update> take_updates(double wait_seconds);
  void close();

  int64_t max_tokens() const;  // 0 until it is opened.
  int64_t unfinished() const;
  bool is_closed() const;

  // For the engine. Its own requests have ids from 0 up, and the service's are negative.
  static bool owns(const Completion& completion) { return completion.request_id < 0; }
  void open(const ModelFolder& model, int64_t max_tokens);
  // Passes on new requests and cancellations, waiting this long at most if there are none.
  void feed(Generator& sampler, const Detokenizer& detokenize, double wait_seconds);
  void deliver(Completion completion);
  // When the sampler has dropped every request.
  void fail_all(const std::string& why);

 private:
  Request to_request(Query query, int64_t id) const;

  const int64_t max_samples_;
  const RandomKey key_;
  mutable std::mutex mutex_;
  std::condition_variable for_engine_;
  std::condition_variable for_clients_;
  std::shared_ptr<const Architecture> architecture_;
  Tokens stop_ids_;
  int64_t max_tokens_ = 0;
  int64_t next_id_ = 1;
  std::map<int64_t, int64_t> unfinished_;  // Samples, by request.
  int64_t unfinished_total_ = 0;
  std::vector<Request> new_;
  std::vector<int64_t> cancelled_;
  std::vector<Update> updates_;
  bool closed_ = false;
};

}  // namespace samestep
