#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "kernels/arguments.h"
#include "moe/balance_config.h"
#include "objectives/objective.h"

// What the learner asks of the trainer's ranks, and what they answer.
namespace samestep {

enum class PassKind : uint8_t {
  kOldLogprobs,
  kReferenceLogprobs,
  kTeacherLogprobs,  // For the teacher's ranks.
  kRouterChoices,    // Counts the routers' own choices.
  kLoss,
  kGradient,  // The loss, and its backward pass.
};

// A teacher gives its likeliest k tokens among the student's ids.
struct TopQuery {
  int64_t k = 0;
  int64_t vocab = 0;
};

// One replica's micro-batches. Every replica gets equally many, and some may be empty.
struct PassCommand {
  PassKind kind = PassKind::kOldLogprobs;
  std::vector<std::vector<Group>> batches;
  std::vector<int64_t> padded_rows;  // For each, as in BatchLayout.
  BalanceTerms balance;
  std::vector<uint64_t> digests = {};         // Of the columns that wait in the data plane.
  bool ends_update = false;                   // No gradient pass follows before the update.
  std::optional<SamplingFilter> filter = {};  // For samples that were not drawn with training's.
  TopQuery top = {};
};

// Only one rank returns each figure, so the ranks' results can be summed.
struct PassResult {
  std::vector<std::vector<float>> logprobs;  // For each sample, from the last stage.
  std::vector<LossTotals> losses;            // For each micro-batch, likewise.
  ExpertLoad load;
  double balance_loss = 0;
  std::vector<TopTokens> tops = {};  // For each sample, if they were asked for.
};

struct UpdateCommand {
  double denominator = 1;
  int64_t rollout = 0;
  ExpertLoad load;  // For the selection biases.
};

inline auto fields(PassCommand& command) {
  auto& [kind, batches, padded_rows, balance, digests, ends_update, filter, top] = command;
  return std::tie(kind, batches, padded_rows, balance, digests, ends_update, filter, top);
}

inline auto fields(PassResult& result) {
  auto& [logprobs, losses, load, balance_loss, tops] = result;
  return std::tie(logprobs, losses, load, balance_loss, tops);
}

inline auto fields(UpdateCommand& command) {
  auto& [denominator, rollout, load] = command;
  return std::tie(denominator, rollout, load);
}

}  // namespace samestep
