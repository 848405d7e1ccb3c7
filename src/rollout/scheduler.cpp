#include "rollout/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace samestep {
namespace {

// The longest sequence, and a page for the gap that a fork leaves.
int64_t fewest_pages(const SamplerLimits& limits) {
  return ceil_div(limits.max_sequence_tokens, limits.rounded_page_tokens()) + 1;
}

// The most that a sequence holds under a window: that, back to the start of a block, with one
// pass's tokens, and pages for the gaps at its start and at a fork.
int64_t most_recent_pages(const SamplerLimits& limits, int64_t window) {
  const int64_t tokens = window + kLargestKeyBlock + limits.max_batch_tokens;
  return std::min(ceil_div(tokens, limits.rounded_page_tokens()) + 2, fewest_pages(limits));
}

PagePools new_pools(const SamplerLimits& limits, int64_t window) {
  const int64_t size = limits.rounded_page_tokens();
  const int64_t recent = std::max(limits.window_tokens / size, most_recent_pages(limits, window));
  return {size, PagePool(std::max(limits.cache_tokens.value_or(0) / size, fewest_pages(limits))),
          window, PagePool(window > 0 ? recent : 0)};
}

// Each sequence of a batch has a state, and a prompt's lasts until all its samples have moved on
// from it. Sequences that are left out of a pass take the slots of parked ones.
int64_t most_states(const SamplerLimits& limits) {
  return limits.max_batch_sequences + ceil_div(limits.max_batch_sequences, 2);
}

// Bounds the search for a parked sequence, and the states that recurrent models keep for them.
int64_t most_parked(const SamplerLimits& limits, bool with_states) {
  return with_states ? limits.max_batch_sequences : 4096;
}

}  // namespace

Scheduler::Scheduler(const SamplerLimits& limits, const CacheExtras& extras)
    : limits_(limits),
      outlasts_updates_(extras.outlasts_updates),
      pools_(new_pools(limits, extras.window)),
      states_(extras.recurrent_state ? most_states(limits) + most_parked(limits, true) : 0),
      routes_(extras.route_ids_per_token) {}

CacheSize Scheduler::cache_size() const {
  const int64_t tiles = pools_.page_tokens / kTileSlots;
  return {pools_.all.capacity() * tiles, state_slots(), pools_.recent.capacity() * tiles};
}

void Scheduler::submit(Request request) {
  const int64_t room = limits_.max_sequence_tokens - std::ssize(request.prompt);
  request.max_new_tokens = std::min(request.max_new_tokens, room);
  std::vector<int64_t> samples(request.keys.size());
  std::iota(samples.begin(), samples.end(), 0);
  const auto shared = std::make_shared<const Request>(std::move(request));
  auto sequence = std::make_unique<Sequence>(
      Sequence{shared, std::move(samples), shared->prompt, {}, 0, PageTable(pools_)});
  if (shared->shares_fairly)
    sequence->fair_share = std::make_shared<FairShareState>(FairShareState{passes_});
  // A request that continues a parked sequence goes before new ones, which would evict its cache.
  sequence->is_new = find_parked(sequence->tokens) == parked_.end();
  const auto place =
      sequence->is_new ? waiting_.end() : std::ranges::find_if(waiting_, &Sequence::is_new);
  waiting_.insert(place, std::move(sequence));
}

void Scheduler::cancel(int64_t request_id) {
  for (Queue* queue : {&waiting_, &running_}) {
    std::erase_if(*queue,
                  [&](const auto& sequence) { return sequence->request->id == request_id; });
  }
}

void Scheduler::abandon_all() {
  waiting_.clear();
  running_.clear();
  forget_contexts();
}

void Scheduler::lose_cache() {
  while (!running_.empty()) preempt_newest();
  forget_contexts();
}

void Scheduler::forget_contexts() {
  parked_.clear();
  pools_.all.forget_prefixes();
  pools_.recent.forget_prefixes();
}

void Scheduler::change_weights() {
  while (!outlasts_updates_ && !running_.empty()) preempt_newest();
  for (const auto& sequence : running_) sequence->is_stale = true;
  forget_contexts();
}

Work Scheduler::plan(int64_t weight_version) {
  being_read_.clear();
  if (std::exchange(weight_version_, weight_version) != weight_version) change_weights();
  const Room whole{limits_.max_batch_sequences, limits_.max_batch_tokens};
  const Room shared = room_to_share(whole, running_, waiting_);
  admit_fairly(shared);
  Work work;
  do {  // Repeats if every sequence that was granted tokens has been preempted.
    count_places(running_, waiting_);
    const Room granted = share_tokens(running_, shared, ++passes_);
    fill(work, {whole.sequences - granted.sequences, whole.tokens - granted.tokens});
  } while (work.batch.rows() == 0 && !running_.empty());
  return work;
}

// Schedules the granted tokens, and as many of the engine's own sequences as fit in `room`.
void Scheduler::fill(Work& work, Room room) {
  const int64_t preemptions = counts_.preemptions;
  for (size_t index = 0;; ++index) {
    const bool has_room = room.sequences > 0 && room.tokens > 0;
    const bool may_admit = has_room && counts_.preemptions == preemptions;
    if (index == running_.size() && !(may_admit && admit_next())) return;
    Sequence& sequence = *running_[index];
    if (!sequence.fair_share && has_room) {
      sequence.granted = std::min(sequence.uncomputed(), room.tokens);
      room = {room.sequences - std::ssize(sequence.samples), room.tokens - sequence.granted};
    }
    if (sequence.granted == 0) continue;
    if (!make_room(index, sequence.granted)) return;
    schedule(sequence, std::exchange(sequence.granted, 0), work);
  }
}

// Admits one of the engine's own sequences, if that leaves every sample a page to grow into.
// Otherwise it would be preempted at once, and its prefill wasted.
bool Scheduler::admit_next() {
  const auto found =
      std::ranges::find_if(waiting_, [](const auto& each) { return !each->fair_share; });
  if (found == waiting_.end()) return false;
  Sequence& next = **found;
  const bool continues = take_cached(next);
  const int64_t headroom = std::ssize(running_) + std::ssize(next.samples);
  if (!running_.empty() &&
      !has_memory(to_compute(next, next.uncomputed()) + Need{headroom, headroom})) {
    give_back_cached(next, continues);
    return false;
  }
  next.is_new = false;
  running_.push_back(std::move(*found));
  waiting_.erase(found);
  return true;
}

void Scheduler::admit_fairly(Room room) {
  count_places(running_, waiting_);
  AdmissionGate gate(running_, room);
  for (std::unique_ptr<Sequence>& next : waiting_) {
    if (next->fair_share && !gate.is_open_to(*next)) continue;
    if (!next->fair_share || !admit_fairly(next)) gate.leave_waiting(*next);
  }
  std::erase(waiting_, nullptr);
}

// If it succeeds, it leaves `next` null.
bool Scheduler::admit_fairly(std::unique_ptr<Sequence>& next) {
  const bool continues = take_cached(*next);
  const auto yielding = find_yielding(running_, *next);
  if (!running_.empty() && yielding == running_.end() && !has_memory_to_start(*next)) {
    give_back_cached(*next, continues);
    return false;
  }
  next->is_new = false;
  next->place = next->fair_share->running++;
  running_.insert(yielding, std::move(next));
  return true;
}

// Reserves memory for prompts that are not computed yet, and a page for each sequence of a pass.
bool Scheduler::has_memory_to_start(const Sequence& next) {
  const int64_t headroom =
      std::min(std::ssize(running_) + std::ssize(next.samples), limits_.max_batch_sequences);
  Need need = to_compute(next, next.uncomputed()) + Need{headroom, headroom, next.state ? 0 : 1};
  for (const auto& sequence : running_) {
    if (sequence->uncomputed() > 1) need = need + to_compute(*sequence, sequence->uncomputed());
    if (!sequence->state) ++need.states;
  }
  return has_memory(need);
}

// Returns whether it continues a parked sequence.
bool Scheduler::take_cached(Sequence& sequence) {
  if (const auto parked = find_parked(sequence.tokens); parked != parked_.end()) {
    sequence.pages.swap((*parked)->pages);
    sequence.state = std::move((*parked)->state);
    parked_.erase(parked);
  }
  if (sequence.pages.length() > 0) return true;
  // The last token is always computed, as its logits are wanted. No state is kept for a prefix, so
  // with recurrent layers its pages are of no use.
  if (state_slots() == 0)
    sequence.pages.reuse_prefix(std::span(sequence.tokens).first(sequence.tokens.size() - 1));
  return false;
}

void Scheduler::give_back_cached(Sequence& sequence, bool was_parked) {
  if (was_parked) park(std::make_unique<Sequence>(sequence));
  sequence.pages.clear();
  sequence.state.reset();
}

// Finds the longest parked sequence whose computed tokens are a proper prefix of these.
Queue::iterator Scheduler::find_parked(const Tokens& tokens) {
  const auto shared_tokens = [&](const std::unique_ptr<Sequence>& parked) {
    const int64_t length = parked->pages.length();
    // From the end, since conversations begin alike.
    const bool matches =
        length < std::ssize(tokens) &&
        std::equal(parked->tokens.rend() - length, parked->tokens.rend(), tokens.rend() - length);
    return matches ? length : 0;
  };
  const auto best = std::ranges::max_element(parked_, {}, shared_tokens);
  return best == parked_.end() || shared_tokens(*best) == 0 ? parked_.end() : best;
}

void Scheduler::park(std::unique_ptr<Sequence> sequence) {
  if (std::ssize(parked_) == most_parked(limits_, state_slots() > 0)) parked_.pop_front();
  parked_.push_back(std::move(sequence));
}

Scheduler::Need Scheduler::to_compute(const Sequence& sequence, int64_t tokens) const {
  const int64_t pages = sequence.pages.pages_needed(tokens);
  return {pages, std::min(pages, most_recent_pages(limits_, pools_.window))};
}

// Parked sequences give way first.
bool Scheduler::has_memory(const Need& need) {
  const auto fits = [&] {
    return pools_.all.available() >= need.pages &&
           (pools_.window == 0 || pools_.recent.available() >= need.recent_pages) &&
           (state_slots() == 0 || states_.available() >= need.states);
  };
  while (!fits() && !parked_.empty()) parked_.pop_front();
  return fits();
}

void Scheduler::preempt_newest() {
  Sequence& newest = *running_.back();
  newest.pages.clear();
  newest.state.reset();
  newest.is_stale = false;
  if (newest.fair_share) newest.fair_share->is_recovering = true;
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  ++counts_.preemptions;
}

// Preempts the newest sequences until the tokens fit. Returns false if this one was preempted.
bool Scheduler::make_room(size_t index, int64_t tokens) {
  const Sequence& sequence = *running_[index];
  while (!has_memory(to_compute(sequence, tokens) +
                     Need{.states = sequence.state.use_count() == 1 ? 0 : 1})) {
    preempt_newest();
    if (index == running_.size()) return false;
  }
  return true;
}

void Scheduler::schedule(Sequence& sequence, int64_t tokens, Work& work) {
  BatchLayout& batch = work.batch;
  if (state_slots() > 0) batch.recurrence.push_back(move_state(sequence, batch.rows(), tokens));
  batch.add_tokens(std::span(sequence.tokens).subspan(sequence.pages.length(), tokens));
  sequence.pages.extend(tokens);
  batch.attention.add_segment(tokens, sequence.pages.tiles());
  if (pools_.window > 0) batch.recent.add_segment(tokens, sequence.pages.recent_tiles());
  counts_.computed_tokens += tokens;
  if (sequence.uncomputed() > 0) return;
  const Request& request = *sequence.request;
  for (const int64_t sample : sequence.samples) {
    const double uniform = request.keys[sample].child(std::ssize(sequence.tokens)).uniform();
    work.draws.push_back({std::ssize(batch.head_rows), request.filter, uniform});
  }
  batch.head_rows.push_back(batch.rows() - 1);
}

// A state is updated in place, unless others share it. Forking a prompt thus copies nothing.
SequenceTree Scheduler::move_state(Sequence& sequence, int64_t row, int64_t rows) {
  const int64_t from = sequence.state ? *sequence.state : kNoState;
  if (sequence.state.use_count() != 1) {
    being_read_.push_back(std::exchange(sequence.state, states_.allocate()));
  }
  return {row, rows, from, *sequence.state};
}

std::vector<Completion> Scheduler::accept(std::span<const DrawnToken> drawn) {
  std::vector<Completion> completions;
  auto next = drawn.begin();
  for (auto& sequence : std::exchange(running_, {})) {
    if (!sequence->is_stale) sequence->pages.publish(sequence->tokens);
    sequence->pages.drop_old_pages(std::ssize(sequence->request->prompt));
    if (sequence->uncomputed() > 0) {
      running_.push_back(std::move(sequence));
      continue;
    }
    if (sequence->fair_share) sequence->fair_share->is_recovering = false;
    const std::vector<int64_t> samples = std::move(sequence->samples);
    for (const int64_t sample : samples) {
      auto fork = sample == samples.back() ? std::exchange(sequence, nullptr)
                                           : std::make_unique<Sequence>(*sequence);
      fork->samples = {sample};
      const std::optional<Finish> finish = append(*fork, *next++);
      if (finish || fork->request->streams) completions.push_back(completion_of(*fork, finish));
      if (!finish) {
        running_.push_back(std::move(fork));
      } else if (fork->request->may_continue && !fork->is_stale) {
        park(std::move(fork));
      }
    }
  }
  return completions;
}

// Says how the sample ends, if it does.
std::optional<Finish> Scheduler::append(Sequence& sequence, DrawnToken drawn) const {
  const Request& request = *sequence.request;
  if (sequence.logprobs.empty()) sequence.first_version = weight_version_;
  sequence.tokens.push_back(static_cast<Token>(drawn.token));
  sequence.logprobs.push_back(drawn.logprob);
  const auto generated = std::span(sequence.tokens).subspan(request.prompt.size());
  if (request.stop.ends(generated)) return Finish::kStop;
  return std::ssize(generated) < request.max_new_tokens ? std::nullopt
                                                        : std::optional(Finish::kLength);
}

Completion Scheduler::completion_of(const Sequence& sequence, std::optional<Finish> finish) const {
  const Request& request = *sequence.request;
  const int64_t count = request.streams ? 1 : std::ssize(sequence.logprobs);
  Completion completion{request.id, sequence.samples[0], {}, {}, finish.has_value()};
  completion.sample.tokens.assign(sequence.tokens.end() - count, sequence.tokens.end());
  completion.sample.sampler_logprobs.assign(sequence.logprobs.end() - count,
                                            sequence.logprobs.end());
  completion.sample.turns = {{0, count, sequence.first_version}};
  completion.sample.finish = finish.value_or(Finish::kStop);
  if (routes_.width() > 0 && !request.streams) {
    const RouteRecord routes = routes_.read(sequence.pages.tiles());
    const auto fork = routes.begin() + std::ssize(request.prompt) * routes_.width();
    completion.prompt_routes.assign(routes.begin(), fork);
    completion.sample.routes.assign(fork, routes.end());
  }
  return completion;
}

}  // namespace samestep
