#include "rollout/request.h"

#include <algorithm>

namespace samestep {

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
