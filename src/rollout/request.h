#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "core/random.h"
#include "core/recipe_keys.h"
#include "core/types.h"
#include "kernels/arguments.h"
#include "kernels/attention_layout.h"
#include "objectives/sample.h"

namespace samestep {

// Turns ids into text, special tokens included.
using Detokenizer = std::function<std::string(std::span<const Token>)>;

// What ends a sample before its length limit. The token that does so stays in the sample.
struct StopRule {
  Tokens ids;
  std::vector<std::string> strings;
  Detokenizer detokenize;  // Needed only for strings.

  // Called after each token, so it looks only at the end.
  bool ends(std::span<const Token> generated) const;
};

// One prompt, to be continued once for each key.
struct Request {
  int64_t id = 0;
  Tokens prompt;
  std::vector<RandomKey> keys;  // A sample draws the token at position p with key.child(p).
  int64_t max_new_tokens = 1;
  SamplingFilter filter;
  StopRule stop;
  bool may_continue = false;   // Keeps its samples' cache for a later turn.
  bool streams = false;        // Each token then comes in a completion of its own.
  bool shares_fairly = false;  // Set by a server. Other requests run in order.
};

// The keys of a prompt's samples in their first turn, as PendingGroup::key_of gives them.
std::vector<RandomKey> sample_keys(RandomKey prompt_key, int64_t samples);

// Throws an InputError, in the words of Model.generate and the server, for settings out of range.
void check_sampling(int64_t samples, int64_t max_new_tokens, const SamplingFilter& filter);

struct Completion {
  int64_t request_id = 0;
  int64_t index = 0;  // Into Request::keys.
  Sample sample;
  RouteRecord prompt_routes = {};
  bool is_last = true;  // Of its sample. Only a stream has others.
};

// For core/wire.h. A request's detokenizer is not sent.
inline auto fields(Request& request) {
  auto& [id, prompt, keys, max_new_tokens, filter, stop, may_continue, streams, shares_fairly] =
      request;
  return std::tie(id, prompt, keys, max_new_tokens, filter, stop.ids, stop.strings, may_continue,
                  streams, shares_fairly);
}

inline auto fields(Completion& completion) {
  auto& [request_id, index, sample, prompt_routes, is_last] = completion;
  return std::tie(request_id, index, sample, prompt_routes, is_last);
}

// Whatever turns requests into completions: one rank's sampler, or all the ranks' together.
class Generator {
 public:
  virtual ~Generator() = default;
  virtual void submit(Request request) = 0;
  virtual bool idle() const = 0;
  // Does a little work, and returns the samples that it finished. If it throws, every request is
  // dropped.
  virtual std::vector<Completion> step() = 0;
  virtual void cancel(int64_t request_id) = 0;
  virtual void abandon_all() = 0;
};

// None of these changes a bit of any sample.
struct SamplerLimits {
  int64_t max_sequence_tokens = 512;
  int64_t page_tokens = 64;             // Rounded up to whole tiles.
  std::optional<int64_t> cache_tokens;  // Unset: what a full batch needs, if memory allows.
  int64_t max_batch_tokens = 2048;
  int64_t max_batch_sequences = 256;
  // What cache_tokens is for layers with a window. It follows from that.
  int64_t window_tokens = 0;

  int64_t rounded_page_tokens() const { return round_up(page_tokens, kTileSlots); }

  SAMESTEP_RECIPE_KEYS(page_tokens, cache_tokens, max_batch_tokens, max_batch_sequences)
};

struct SamplerOptions {
  bool record_routes = false;
  // After a weight update, samples in flight keep the cache that the old weights computed.
  bool keeps_cache_after_update = false;
  int64_t ranks_on_host = 1;   // They share its memory.
  int64_t promised_bytes = 0;  // Device memory reserved for weights that are not loaded yet.
  std::function<void()> before_step = [] {};  // May bring the weights back to the device.
};

}  // namespace samestep
