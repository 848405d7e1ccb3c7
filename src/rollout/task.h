#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "objectives/sample.h"
#include "rollout/environment.h"

// What the edge supplies: prompts as token ids, and scores for what was sampled from them.
namespace samestep {

class PromptSource {
 public:
  virtual ~PromptSource() = default;
  virtual int64_t size() const = 0;
  virtual std::span<const Token> prompt(int64_t row) const = 0;
};

// Rows that hold their own samples: one conversation, or a chosen and a rejected one.
class DemonstrationSource {
 public:
  virtual ~DemonstrationSource() = default;
  virtual int64_t size() const = 0;
  virtual Token largest_id() const = 0;
  // A token to train on is given as ~id. Each sequence ends with one, and begins with none.
  virtual std::vector<Tokens> sequences(int64_t row) const = 0;
};

struct GroupScores {
  int64_t job_id = 0;
  std::vector<std::optional<double>> scores;  // One for each sample; empty where it is unscored.
  std::string error;                          // Why the first unscored sample failed.
  std::vector<std::vector<FunctionScore>> function_scores = {};  // For each sample, or for none.
  std::vector<Notes> notes = {};                                 // Likewise.
};

// Scores groups, perhaps in the background while sampling goes on.
class Scorer {
 public:
  virtual ~Scorer() = default;
  // Must not wait for the scores.
  virtual void submit(int64_t job_id, const Group& group) = 0;
  // Returns the scores that are ready, in any order. Waits at most this long for the first.
  virtual std::vector<GroupScores> collect(double wait_seconds) = 0;
  // Scores that are still to come are no longer wanted.
  virtual void abandon_all() {}
};

struct Task {
  const PromptSource* prompts = nullptr;
  Scorer* scorer = nullptr;
  Environment* environment = nullptr;  // Without one, every row is scored after one turn.
  const DemonstrationSource* demonstrations = nullptr;  // Without a sampler, in place of the rest.
};

class PromptList final : public PromptSource {
 public:
  explicit PromptList(std::vector<Tokens> prompts) : prompts_(std::move(prompts)) {}
  int64_t size() const override { return std::ssize(prompts_); }
  std::span<const Token> prompt(int64_t row) const override { return prompts_[row]; }

 private:
  std::vector<Tokens> prompts_;
};

// Scores each sample at once, with a function.
class FunctionScorer final : public Scorer {
 public:
  using Score = std::function<std::optional<double>(const Group&, const Sample&)>;
  explicit FunctionScorer(Score score) : score_(std::move(score)) {}

  void submit(int64_t job_id, const Group& group) override {
    GroupScores& result = ready_.emplace_back(GroupScores{job_id, {}, {}});
    for (const Sample& sample : group.samples) result.scores.push_back(score_(group, sample));
  }
  std::vector<GroupScores> collect(double /*wait_seconds*/) override {
    return std::exchange(ready_, {});
  }

 private:
  Score score_;
  std::vector<GroupScores> ready_;
};

}  // namespace samestep
