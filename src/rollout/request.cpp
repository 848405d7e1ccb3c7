#include "rollout/request.h"

#include <algorithm>

#include "core/error.h"

namespace samestep {

std::vector<RandomKey> sample_keys(RandomKey prompt_key, int64_t samples) {
  std::vector<RandomKey> keys;
  keys.reserve(samples);
  for (int64_t sample = 0; sample < samples; ++sample)
    keys.push_back(prompt_key.child(sample).child(0));
  return keys;
}

void check_sampling(int64_t samples, int64_t max_new_tokens, const SamplingFilter& filter) {
  if (samples < 1) throw InputError("n must be at least 1");
  if (max_new_tokens < 1) throw InputError("max_new_tokens must be at least 1");
  if (!filter.greedy() && !(filter.temperature >= 1e-6 && filter.temperature <= 1e6)) {
    throw InputError("temperature must be from 1e-6 to 1e6, or 0 to pick the likeliest token");
  }
  if (!(filter.top_p > 0 && filter.top_p <= 1)) throw InputError("top_p must be in (0, 1]");
  if (filter.top_k < 0) throw InputError("top_k must be positive, or None to keep every token");
}

bool StopRule::ends(std::span<const Token> generated) const {
  if (std::ranges::find(ids, generated.back()) != ids.end()) return true;
  if (strings.empty()) return false;
  // A token is at least a byte. One more keeps decoders from trimming a leading space.
  const size_t window = std::ranges::max(strings, {}, &std::string::size).size() + 1;
  const std::string tail = detokenize(generated.last(std::min(window, generated.size())));
  return std::ranges::any_of(
      strings, [&](const std::string& stop) { return tail.find(stop) != std::string::npos; });
}

}  // namespace samestep
