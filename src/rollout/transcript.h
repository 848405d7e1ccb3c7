#pragma once

#include <span>

#include "objectives/sample.h"
#include "rollout/environment.h"
#include "rollout/request.h"

// While an episode runs, its Sample holds all its tokens, including the first prompt. Tokens are
// only appended, so each is trained in exactly the context that it was sampled in.
namespace samestep {

// `prompt` is what the completion continued.
void add_turn(Sample& transcript, std::span<const Token> prompt, Completion completion);

// Throws an InputError unless the turns continue one another. Turns without a token are left out.
Sample transcript_of(const Trajectory& trajectory);

// Turns a group's transcripts into samples that share the longest prompt they can. If none has a
// turn, the group keeps the prompt that it has.
void share_prompt(Group& group);

}  // namespace samestep
