#pragma once

#include <atomic>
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

// Queues requests from other threads, such as a server's, and their results. The engine's thread
// submits them between its passes, where they share batches with its own sampling.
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

  // For clients. Returns the request's id, or nothing if the queue is full.
  std::optional<int64_t> submit(Query query);
  void cancel(int64_t request);
  std::vector<Update> take_updates(double wait_seconds);
  void close();

  int64_t max_tokens() const { return max_tokens_; }  // 0 until it is opened.
  int64_t unfinished() const { return unfinished_total_; }
  bool is_closed() const { return closed_; }

  // For the engine. Its own requests have ids from 0 up, and the service's are negative.
  static bool owns(const Completion& completion) { return completion.request_id < 0; }
  void open(const ModelFolder& model, int64_t max_tokens);
  // Passes on new requests and cancellations, waiting this long at most if there are none.
  void feed(Generator& sampler, const Detokenizer& detokenize, double wait_seconds);
  void deliver(Completion completion);
  // Fails every request, after the sampler has dropped them.
  void fail_all(const std::string& why);

 private:
  Request to_request(Query query, int64_t id) const;

  const int64_t max_samples_;
  const RandomKey key_;
  std::mutex mutex_;  // Held for every write, to the atomics too.
  std::condition_variable for_engine_;
  std::condition_variable for_clients_;
  std::shared_ptr<const Architecture> architecture_;
  Tokens stop_ids_;
  std::atomic<int64_t> max_tokens_ = 0;
  int64_t next_id_ = 1;
  std::map<int64_t, int64_t> unfinished_;  // Samples, by request.
  std::atomic<int64_t> unfinished_total_ = 0;
  std::vector<Request> new_;
  std::vector<int64_t> cancelled_;
  std::vector<Update> updates_;
  std::atomic<bool> closed_ = false;
};

}  // namespace samestep
