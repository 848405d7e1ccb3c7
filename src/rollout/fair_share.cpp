#include "rollout/fair_share.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace samestep {
namespace {

// The most tokens that the sequence's request can reach.
int64_t size_of(const Sequence& sequence) {
  const Request& request = *sequence.request;
  return std::ssize(request.prompt) + std::ssize(request.keys) * request.max_new_tokens;
}

bool dwarfs(int64_t large, int64_t small) { return large / 4 >= small; }

bool leads(const Sequence& sequence) { return sequence.fair_share && sequence.place == 0; }

// Each request's first sequence comes before any second one. Ties go to the longest wait.
std::vector<Sequence*> choose_sequences(const Queue& running, Room room) {
  std::vector<Sequence*> line;
  for (const auto& sequence : running) {
    if (sequence->fair_share) line.push_back(sequence.get());
  }
  std::ranges::stable_sort(line, {}, [](const Sequence* sequence) {
    return std::pair(sequence->place, sequence->fair_share->last_pass);
  });
  std::vector<Sequence*> chosen;
  int64_t forks = 0;  // A prompt draws a token for each of its samples.
  for (Sequence* sequence : line) {
    if (std::ssize(chosen) == std::min(room.sequences, room.tokens)) break;
    if (sequence->samples.size() > 1 && forks >= room.sequences) continue;
    forks += std::ssize(sequence->samples) - 1;
    chosen.push_back(sequence);
  }
  return chosen;
}

}  // namespace

Room room_to_share(Room whole, const Queue& running, const Queue& waiting) {
  Room left = whole;
  for (const Queue* queue : {&running, &waiting}) {
    for (const auto& sequence : *queue) {
      if (sequence->fair_share) continue;
      left.sequences -= std::ssize(sequence->samples);
      left.tokens -= sequence->uncomputed();
    }
  }
  return {std::max(left.sequences, ceil_div(whole.sequences, 4)),
          std::max(left.tokens, ceil_div(whole.tokens, 4))};
}

void count_places(const Queue& running, const Queue& waiting) {
  for (const Queue* queue : {&running, &waiting}) {
    for (const auto& sequence : *queue) {
      if (sequence->fair_share) sequence->fair_share->running = 0;
    }
  }
  for (const auto& sequence : running) {
    if (sequence->fair_share) sequence->place = sequence->fair_share->running++;
  }
}

Room share_tokens(const Queue& running, Room room, int64_t pass) {
  for (const auto& sequence : running) sequence->granted = 0;
  std::vector<Sequence*> chosen = choose_sequences(running, room);
  // The shortest first, so that what they leave of their shares goes to the longer.
  std::ranges::stable_sort(chosen, {}, &Sequence::uncomputed);
  Room granted;
  for (Sequence* sequence : chosen) {
    const int64_t share = (room.tokens - granted.tokens) / (std::ssize(chosen) - granted.sequences);
    sequence->granted = std::min(sequence->uncomputed(), share);
    sequence->fair_share->last_pass = pass;
    granted = {granted.sequences + 1, granted.tokens + sequence->granted};
  }
  return granted;
}

Queue::iterator find_yielding(Queue& running, const Sequence& newcomer) {
  // A request that has just lost pages keeps the rest, or small requests could starve it.
  const auto yields = [&](const std::unique_ptr<Sequence>& sequence) {
    return sequence->fair_share && !sequence->fair_share->is_recovering &&
           dwarfs(size_of(*sequence), size_of(newcomer));
  };
  return std::find_if_not(running.rbegin(), running.rend(), yields).base();
}

AdmissionGate::AdmissionGate(const Queue& running, Room room) : running_(running), room_(room) {
  for (const auto& sequence : running)
    largest_running_ = std::max(largest_running_, size_of(*sequence));
}

bool AdmissionGate::is_open_to(const Sequence& next) {
  const int64_t size = size_of(next);
  const int64_t prompt = std::ssize(next.tokens);
  if (!may_overtake(size) || prompt >= without_tokens_) return false;
  if (next.fair_share->running == 0 && (size >= without_slot_ || !has_sequence_slot(size))) {
    without_slot_ = std::min(without_slot_, size);
    return false;
  }
  if (has_tokens(prompt)) return true;
  without_tokens_ = prompt;
  return false;
}

void AdmissionGate::leave_waiting(const Sequence& next) {
  without_memory_ = std::min(without_memory_, size_of(next));
}

// Small requests may overtake only while a large one runs, or they could hold the memory forever.
bool AdmissionGate::may_overtake(int64_t size) const {
  return without_memory_ == kNone || dwarfs(std::min(without_memory_, largest_running_), size);
}

bool AdmissionGate::has_sequence_slot(int64_t size) const {
  const auto is_peer = [&](const std::unique_ptr<Sequence>& sequence) {
    return leads(*sequence) && !dwarfs(size_of(*sequence), size);
  };
  return std::ranges::count_if(running_, is_peer) < room_.sequences + ceil_div(room_.sequences, 4);
}

// A prompt waits until a pass has room for it, since its prefix may be in the cache by then.
bool AdmissionGate::has_tokens(int64_t prompt) const {
  int64_t backlog = 0;
  for (const auto& sequence : running_) {
    const int64_t tokens = sequence->uncomputed();
    if (leads(*sequence) && tokens > 1 && !dwarfs(tokens, prompt)) backlog += tokens;
  }
  return backlog < room_.tokens;
}

}  // namespace samestep
