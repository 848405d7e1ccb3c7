#include "objectives/sample.h"

#include <utility>

namespace samestep {
namespace {

template <class Values>
void move_front(Values& from, int64_t count, Values* to) {
  if (to != nullptr) to->insert(to->end(), from.begin(), from.begin() + count);
  from.erase(from.begin(), from.begin() + count);
}

}  // namespace

void extend_prompt(Group& group, int64_t tokens) {
  bool is_first = true;
  for (Sample& sample : group.samples) {
    if (sample.tokens.empty()) continue;
    const bool gives = std::exchange(is_first, false);
    const int64_t ids_per_token = std::ssize(sample.routes) / (std::ssize(sample.tokens) - 1);
    move_front(sample.routes, tokens * ids_per_token, gives ? &group.prompt_routes : nullptr);
    move_front(sample.tokens, tokens, gives ? &group.prompt : nullptr);
    for (Turn& turn : sample.turns) {
      turn.begin -= tokens;
      turn.end -= tokens;
    }
  }
}

}  // namespace samestep
