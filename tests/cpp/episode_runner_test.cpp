#include "rollout/episode_runner.h"

#include <gtest/gtest.h>

#include <set>

#include "dice.h"
#include "objectives/advantages.h"
#include "ops/backends.h"
#include "rollout/sampler.h"
#include "rollout/transcript.h"
#include "tiny_model.h"

namespace samestep {
namespace {

// Answers each turn with ids that follow from it, and pays 1 for each.
class Echo : public Environment {
 public:
  bool is_multi_turn(int64_t /*row*/) const override { return true; }
  void begin(const EpisodeStart& start) override {
    if (first_id < 0) first_id = start.episode_id;
    answer({start.episode_id, opening(start.episode_id - first_id, start.row)});
  }
  void step(int64_t episode_id, std::span<const Token> turn) override {
    answer({episode_id, Dice(turn[0]).tokens(1 + turn[0] % 19, TinyModel::kVocab), 1});
  }
  void finish(int64_t episode_id) override { answer({episode_id, {}, 0.5, true}); }
  void abandon(int64_t episode_id) override { abandoned.insert(episode_id - first_id); }
  void abandon_all() override {}
  EnvironmentEvents poll(double /*wait_seconds*/) override { return std::exchange(events, {}); }

  virtual Tokens opening(int64_t /*episode*/, int64_t row) {
    return Dice(row).tokens(40, TinyModel::kVocab);
  }
  virtual void answer(const Observation& observation) {
    events.observations.push_back(observation);
  }

  int64_t first_id = -1;
  EnvironmentEvents events;
  std::set<int64_t> abandoned;
};

struct Game {
  explicit Game(const std::string& family)
      : tiny(family, backend_names().front(), Precision::kBfloat16) {}

  std::vector<Group> pending(Environment& environment, int64_t cache_tokens = 1 << 14) {
    Sampler sampler(*tiny.model, {settings.max_tokens, 32, cache_tokens, 2048, batch},
                    {.record_routes = true});
    const PromptList prompts({{1}, {2}});
    const Task task{&prompts, nullptr, &environment};
    std::vector<PendingGroup> pending_groups;
    for (int64_t id = 0; id < std::ssize(rows); ++id) {
      const RandomKey key = RandomKey(5).child(id);
      pending_groups.push_back(
          {{.row = rows[id], .prompt = {}, .samples = {}, .id = id}, key, key});
    }
    std::vector<Group> groups;
    for (PendingGroup& pending :
         EpisodeRunner(sampler, nullptr, task, settings).run_all(pending_groups, ignore_progress)) {
      groups.push_back(std::move(pending.group));
      first_errors.push_back(pending.first_error);
    }
    computed_tokens = sampler.counts().computed_tokens;
    return groups;
  }

  void expect_no_gap(std::vector<Group>& groups) const {
    TrainerConfig config;
    config.scoring.filter = settings.filter;
    const Trainer trainer(*tiny.model, config);
    compute_logprobs(TrainerGroup::alone(trainer), PassKind::kOldLogprobs, all_samples(groups),
                     config, ignore_progress);
    for (const auto& [group, sample] : all_samples(groups))
      EXPECT_EQ(sample->old_logprobs, sample->sampler_logprobs);
  }

  TinyModel tiny;
  EpisodeSettings settings{3, 6, {1, 0.9}, {}, 5, 200, TinyModel::kVocab};
  std::vector<int64_t> rows{0, 1};
  int64_t batch = 16;
  int64_t computed_tokens = 0;
  std::vector<std::string> first_errors;
};

TEST(Episodes, TheCacheSurvivesBetweenTurnsAndLosingItChangesNoBit) {
  for (const char* family : {"qwen3_moe", "nemotron_h"}) {
    Game game(family);
    Echo echo;
    std::vector<Group> groups = game.pending(echo);
    int64_t distinct_rows = 0;
    for (Group& group : groups) distinct_rows += rows_of(all_samples({&group, 1}));
    EXPECT_EQ(game.computed_tokens, distinct_rows);
    game.expect_no_gap(groups);

    std::vector<Group> starved = game.pending(echo, /*cache_tokens=*/0);
    EXPECT_GT(game.computed_tokens, distinct_rows);
    for (size_t i = 0; i < 6; ++i) {
      const Sample& sample = groups[i / 3].samples[i % 3];
      EXPECT_EQ(sample.turns.size(), 5);
      EXPECT_EQ(sample.score, 5.5);
      EXPECT_EQ(sample.sampler_logprobs, starved[i / 3].samples[i % 3].sampler_logprobs);
      EXPECT_EQ(sample.routes, starved[i / 3].samples[i % 3].routes);
    }
  }
}

TEST(Episodes, StatesSurviveWhenEpisodesFarOutnumberTheBatch) {
  Game game("nemotron_h");
  game.batch = 4;
  game.settings.samples_per_prompt = 2;
  game.rows = std::vector<int64_t>(12, 0);
  Echo echo;
  std::vector<Group> groups = game.pending(echo);
  EXPECT_EQ(game.computed_tokens, rows_of(all_samples(groups)));
}

TEST(Episodes, FaultLengthTheLimitHoldsAfterTheEnvironmentsText) {
  Game game("llama");
  game.settings.max_tokens = 64;
  Echo echo;
  std::vector<Group> groups = game.pending(echo);
  for (const auto& [group, sample] : all_samples(groups)) {
    EXPECT_LE(group->prompt.size() + sample->tokens.size(), 64);
    EXPECT_EQ(sample->turns.back().end, std::ssize(sample->tokens));
    EXPECT_EQ(sample->finish, Finish::kLength);
    EXPECT_EQ(sample->score, static_cast<double>(sample->turns.size()) + 0.5);
  }
}

TEST(Episodes, ASlowEpisodeStallsNoOtherAndABadOneCostsOnlyItself) {
  struct Unruly : Echo {
    void answer(const Observation& observation) override {
      const int64_t episode = observation.episode_id - first_id;
      if (episode == 0 && finished < 2) return held.push_back(observation);
      Observation& sent = events.observations.emplace_back(observation);
      if (episode == 1) sent.error = "it threw";
      if (episode == 3 && sent.reward > 0) sent.reward = NAN;
      if (episode == 4 && sent.reward > 0) sent.tokens = {TinyModel::kVocab};
      if (sent.done && ++finished == 2) events.observations.push_back(held.at(0));
    }
    std::vector<Observation> held;
    int finished = 0;
  } unruly;
  Game game("llama");
  std::vector<Group> groups = game.pending(unruly);
  std::vector<std::optional<double>> scores;
  for (const SampleRef& ref : all_samples(groups)) scores.push_back(ref.sample->score);
  EXPECT_EQ(scores, (std::vector<std::optional<double>>{5.5, {}, 5.5, {}, {}, 5.5}));
  EXPECT_EQ(game.first_errors[0], "it threw");
  EXPECT_EQ(unruly.abandoned, (std::set<int64_t>{1, 3, 4}));
  game.expect_no_gap(groups);
}

TEST(Episodes, ThoseOfAGroupMayBeginDifferentlyAndAreStillComparedOnlyWithEachOther) {
  for (const int64_t shared : {0, 7}) {
    struct Varied : Echo {
      Tokens opening(int64_t episode, int64_t /*row*/) override {
        Tokens tokens(shared, 9);
        tokens.resize(shared + 1 + episode, static_cast<Token>(20 + episode));
        return tokens;
      }
      int64_t shared = 0;
    } varied;
    varied.shared = shared;
    Game game("qwen3_moe");
    std::vector<Group> groups = game.pending(varied);
    EXPECT_EQ(groups[1].prompt, Tokens(shared, 9));
    game.expect_no_gap(groups);
    for (const auto& [group, sample] : all_samples(groups))
      sample->reward = static_cast<double>(group->row);
    assign_advantages(groups, {}, {});
    for (const auto& [group, sample] : all_samples(groups))
      EXPECT_EQ(sample->advantages, std::vector<float>(30));
  }
}

TEST(Transcript, FlaggedTurnsGetTheirOwnAdvantageAndTurnsMustContinueEachOther) {
  Trajectory trajectory{0,
                        {{{1, 2}, {3}, {-1}, true, true},
                         {{1, 2, 3, 4}, {5, 6}, {-1, -1}},
                         {{1, 2, 3, 4, 5, 6}, {7}, {-1}, false, true}}};
  Group group{0, {}, {transcript_of(trajectory), transcript_of(trajectory)}};
  share_prompt(group);
  EXPECT_EQ(group.prompt, (Tokens{1, 2}));
  group.samples[0].score = group.samples[0].reward = 1;
  group.samples[1].score = 0;
  AdvantageConfig config;
  config.invalid_tool_call_advantage = -5;
  config.malformed_thinking_advantage = -3;
  assign_advantages({&group, 1}, config, {});
  EXPECT_EQ(group.samples[0].advantages, (std::vector<float>{-5, 1, 1, -3}));

  trajectory.turns[1].prompt[2] = 9;
  EXPECT_THROW(transcript_of(trajectory), InputError);
}

}  // namespace
}  // namespace samestep
