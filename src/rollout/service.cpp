#include "rollout/service.h"

#include <chrono>

namespace samestep {

using Seconds = std::chrono::duration<double>;

void Service::open(const ModelFolder& model, int64_t max_tokens) {
  const std::scoped_lock lock(mutex_);
  architecture_ = model.architecture();
  stop_ids_ = model.stop_ids({});
  max_tokens_ = max_tokens;
}

// A seeded request draws as Inference::generate does for its first prompt.
Request Service::to_request(Query query, int64_t id) const {
  const RandomKey key = query.seed ? RandomKey(*query.seed).child(0) : key_.child(-id);
  Request request{-id,
                  std::move(query.prompt),
                  sample_keys(key, query.samples),
                  query.max_new_tokens,
                  query.filter,
                  {}};
  request.may_continue = request.shares_fairly = true;
  request.streams = query.streams;
  request.stop.strings = std::move(query.stop_strings);
  if (query.ignore_eos) return request;
  request.stop.ids = std::move(query.stop_ids);
  request.stop.ids.insert(request.stop.ids.end(), stop_ids_.begin(), stop_ids_.end());
  return request;
}

std::optional<int64_t> Service::submit(Query query) {
  check_sampling(query.samples, query.max_new_tokens, query.filter);
  const std::scoped_lock lock(mutex_);
  if (!architecture_ || closed_) throw RunError("The model is not being served");
  check_sequence(*architecture_, query.prompt, max_tokens_ - 1, "The prompt");
  if (query.samples > max_samples_) throw InputError("n must be at most ", max_samples_);
  if (unfinished_total_ + query.samples > max_samples_) return std::nullopt;
  const int64_t id = next_id_++;
  unfinished_total_ += unfinished_[id] = query.samples;
  new_.push_back(to_request(std::move(query), id));
  for_engine_.notify_one();
  return id;
}

void Service::cancel(int64_t request) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(updates_, [&](const Update& update) { return update.request == request; });
  const auto found = unfinished_.find(request);
  if (found == unfinished_.end()) return;
  unfinished_total_ -= found->second;
  unfinished_.erase(found);
  if (std::erase_if(new_, [&](const Request& each) { return each.id == -request; }) == 0) {
    cancelled_.push_back(-request);
  }
}

std::vector<Service::Update> Service::take_updates(double wait_seconds) {
  std::unique_lock lock(mutex_);
  for_clients_.wait_for(lock, Seconds(wait_seconds), [&] { return closed_ || !updates_.empty(); });
  return std::exchange(updates_, {});
}

void Service::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for_engine_.notify_all();
  for_clients_.notify_all();
}

void Service::feed(Generator& sampler, const Detokenizer& detokenize, double wait_seconds) {
  std::unique_lock lock(mutex_);
  if (wait_seconds > 0) {
    for_engine_.wait_for(lock, Seconds(wait_seconds), [&] { return closed_ || !new_.empty(); });
  }
  const std::vector<int64_t> cancelled = std::exchange(cancelled_, {});
  std::vector<Request> requests = std::exchange(new_, {});
  lock.unlock();
  for (const int64_t id : cancelled) sampler.cancel(id);
  for (Request& request : requests) {
    request.stop.detokenize = detokenize;
    sampler.submit(std::move(request));
  }
}

void Service::deliver(Completion completion) {
  const std::scoped_lock lock(mutex_);
  const auto found = unfinished_.find(-completion.request_id);
  if (found == unfinished_.end()) return;  // It was cancelled during the pass.
  Sample& sample = completion.sample;
  updates_.push_back({found->first, completion.index, std::move(sample.tokens),
                      std::move(sample.sampler_logprobs)});
  if (completion.is_last) {
    updates_.back().finish = sample.finish;
    --unfinished_total_;
    if (--found->second == 0) unfinished_.erase(found);
  }
  for_clients_.notify_one();
}

void Service::fail_all(const std::string& why) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [request, samples] : std::exchange(unfinished_, {})) {
    updates_.push_back({.request = request, .error = why});
  }
  new_.clear();
  unfinished_total_ = 0;
  for_clients_.notify_one();
}

}  // namespace samestep
