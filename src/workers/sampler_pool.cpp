#include "workers/sampler_pool.h"

#include <algorithm>
#include <numeric>

namespace samestep {
namespace {

constexpr size_t kMostHomes = 1 << 16;

uint64_t digest_one(uint64_t digest, Token token) {
  return (digest + token + 1) * 0x9e3779b97f4a7c15;
}
uint64_t digest_all(uint64_t digest, const Tokens& tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), digest, digest_one);
}

}  // namespace

void SamplerPool::submit(Request request) {
  if (const auto home = take_home_of(request.prompt)) {
    assign(request, {0, std::ssize(request.keys)}, *home);
  } else {
    waiting_.push_back(std::move(request));
  }
}

std::optional<int64_t> SamplerPool::take_home_of(const Tokens& prompt) {
  std::optional<int64_t> home;
  uint64_t digest = 0;
  for (size_t i = 0; i < prompt.size() && !homes_.empty(); ++i) {
    if (const auto found = homes_.extract(digest = digest_one(digest, prompt[i])))
      home = found.mapped();
  }
  return home;
}

void SamplerPool::assign(const Request& request, Interval samples, int64_t replica) {
  Request& piece = commands_[replica].requests.emplace_back(request);
  piece.id = next_id_++;
  piece.keys.assign(request.keys.begin() + samples.begin, request.keys.begin() + samples.end());
  pieces_[piece.id] = {request.id, replica, samples.begin, samples.size, std::nullopt};
  if (request.may_continue && !request.streams)
    pieces_[piece.id].prompt_digest = digest_all(0, request.prompt);
  unfinished_[replica] += samples.size;
}

void SamplerPool::distribute() {
  Counts targets = unfinished_;
  for (const Request& request : waiting_) {
    for (size_t i = 0; i < request.keys.size(); ++i) ++*std::ranges::min_element(targets);
  }
  int64_t replica = 0;
  for (const Request& request : std::exchange(waiting_, {})) {
    for (Interval given; given.end() < std::ssize(request.keys);) {
      while (unfinished_[replica] == targets[replica]) ++replica;
      given = {given.end(), std::min(targets[replica] - unfinished_[replica],
                                     std::ssize(request.keys) - given.end())};
      assign(request, given, replica);
    }
  }
}

Completion SamplerPool::accept(Completion completion) {
  const auto found = pieces_.find(completion.request_id);
  Piece& piece = found->second;
  completion.request_id = piece.request_id;
  completion.index += piece.first_sample;
  if (!completion.is_last) return completion;
  if (homes_.size() == kMostHomes) homes_.clear();
  if (piece.prompt_digest)
    homes_[digest_all(*piece.prompt_digest, completion.sample.tokens)] = piece.replica;
  --unfinished_[piece.replica];
  if (--piece.unfinished == 0) pieces_.erase(found);
  return completion;
}

std::vector<Completion> SamplerPool::step() {
  distribute();
  std::vector<SampleCommand> by_rank(workers_.ranks() - place_.ranks);
  by_rank.reserve(workers_.ranks());
  for (int64_t rank = 0; rank < place_.ranks; ++rank)
    by_rank.push_back(commands_[place_.of(rank).replica()]);
  std::ranges::fill(commands_, SampleCommand{});
  std::vector<Completion> finished;
  try {
    for (std::vector<Completion>& result : workers_.run(&Worker::sample, std::move(by_rank))) {
      for (Completion& completion : result) finished.push_back(accept(std::move(completion)));
    }
  } catch (...) {
    abandon_all();
    throw;
  }
  return finished;
}

// The ranks learn of a cancellation, or of abandon_all, with their next command.
void SamplerPool::cancel(int64_t request_id) {
  std::erase_if(waiting_, [&](const Request& request) { return request.id == request_id; });
  std::erase_if(pieces_, [&](const auto& entry) {
    const auto& [id, piece] = entry;
    if (piece.request_id != request_id) return false;
    SampleCommand& command = commands_[piece.replica];
    std::erase_if(command.requests,
                  [wanted = id](const Request& request) { return request.id == wanted; });
    command.cancelled.push_back(id);
    unfinished_[piece.replica] -= piece.unfinished;
    return true;
  });
}

void SamplerPool::abandon_all() {
  waiting_.clear();
  pieces_.clear();
  std::ranges::fill(unfinished_, 0);
  std::ranges::fill(commands_, SampleCommand{.abandon_all = true});
}

}  // namespace samestep
