#include "rollout/scheduler.h"

#include <gtest/gtest.h>

#include <map>

#include "dice.h"

namespace samestep {
namespace {

uint64_t absorb(uint64_t digest, int64_t token) { return digest * 1'000'003 + token + 1; }

// Stands in for a model. Each slot keeps a digest of the context that it was computed in, and a
// row fails the test unless its context's slots hold exactly its own prefixes, under these weights.
class FakeModel {
 public:
  explicit FakeModel(int64_t window = 0) : window(window) {}

  int64_t window;
  int64_t version = 1;

  std::map<std::pair<int64_t, int64_t>, Sample> run(Scheduler& scheduler,
                                                    const SamplerLimits& limits) {
    std::map<std::pair<int64_t, int64_t>, Sample> samples;
    for (int64_t steps = 0; !scheduler.idle() && steps < 100'000; ++steps) {
      const Work work = scheduler.plan(version);
      EXPECT_GT(work.batch.rows(), 0);
      EXPECT_LE(work.batch.rows(), limits.max_batch_tokens);
      EXPECT_LE(std::ssize(work.batch.attention.segments), limits.max_batch_sequences);
      if (scheduler.routes().width() > 0) {  // Each token's route is the token.
        scheduler.routes().write(work.batch.attention.slots,
                                 {work.batch.tokens.begin(), work.batch.tokens.end()});
      }
      for (auto& done : scheduler.accept(forward(work, scheduler))) {
        done.sample.routes.insert(done.sample.routes.begin(), done.prompt_routes.begin(),
                                  done.prompt_routes.end());
        EXPECT_TRUE(samples.try_emplace({done.request_id, done.index}, done.sample).second);
      }
    }
    EXPECT_TRUE(scheduler.idle());
    return samples;
  }

  std::vector<DrawnToken> forward(const Work& work, const Scheduler& scheduler) {
    if (scheduler.state_slots() > 0) advance_states(work.batch, scheduler.state_slots());
    const AttentionLayout& layout = work.batch.attention;
    const CacheSize size = scheduler.cache_size();
    slots_.resize(size.tiles * kTileSlots);
    for (int64_t row = 0; row < work.batch.rows(); ++row) {
      slots_.at(layout.slots[row]) = {work.batch.tokens[row], std::nullopt};
    }
    for (const Segment& segment : layout.segments) read_context(layout, segment);
    if (window > 0) read_windows(work.batch, size.window_tiles);
    for (const SequenceTree& tree : work.batch.recurrence) {
      const int64_t last_row = tree.row + tree.trunk_rows - 1;
      EXPECT_EQ(states_.at(tree.to_slot), slots_[layout.slots[last_row]].digest);
    }
    std::vector<DrawnToken> drawn;
    for (const Draw& draw : work.draws) {
      const uint64_t digest =
          slots_[layout.slots[work.batch.head_rows[draw.row]]].digest.value_or(0);
      drawn.push_back({next_token(digest, draw.uniform), -1});
    }
    return drawn;
  }

  static int64_t next_token(uint64_t digest, double uniform) {
    return static_cast<int64_t>((digest + static_cast<uint64_t>(uniform * 1000)) % 50);
  }

 private:
  struct Slot {
    int64_t token = -1;
    std::optional<uint64_t> digest;
  };

  // A state is a digest too.
  void advance_states(const BatchLayout& batch, int64_t slots) {
    states_.resize(slots);
    ASSERT_EQ(batch.recurrence.size(), batch.attention.segments.size());
    for (const SequenceTree& tree : batch.recurrence) {
      const auto reads_it = [&](const SequenceTree& other) {
        return &other != &tree && other.from_slot == tree.to_slot;
      };
      ASSERT_TRUE(std::ranges::none_of(batch.recurrence, reads_it));
      uint64_t digest = tree.from_slot == kNoState ? version : states_.at(tree.from_slot);
      for (int64_t i = 0; i < tree.trunk_rows; ++i)
        digest = absorb(digest, batch.tokens[tree.row + i]);
      states_.at(tree.to_slot) = digest;
    }
  }

  void read_context(const AttentionLayout& layout, const Segment& segment) {
    auto digest = static_cast<uint64_t>(version);
    int64_t position = 0;
    for (int64_t i = segment.first_tile; i < segment.end_tile; ++i) {
      for (int64_t place = 0; place < layout.tiles[i].count; ++place, ++position) {
        Slot& slot = slots_.at(layout.tiles[i].index * kTileSlots + place);
        digest = absorb(digest, slot.token);
        if (position >= segment.position) slot.digest = digest;
        ASSERT_EQ(slot.digest, digest);
      }
    }
    ASSERT_EQ(position, segment.position + segment.rows);
  }

  // A layer with a window must find what the others do, in all the slots that a kernel may read.
  void read_windows(const BatchLayout& batch, int64_t tiles) {
    recent_.resize(tiles * kTileSlots);
    for (int64_t row = 0; row < batch.rows(); ++row)
      recent_.at(batch.recent.slots.at(row)) = slots_[batch.attention.slots[row]].digest;
    ASSERT_EQ(batch.recent.positions(), batch.attention.positions());
    for (size_t i = 0; const Segment& segment : batch.attention.segments) {
      const std::vector all = slots_in(batch.attention.context_of(segment));
      const std::vector kept = slots_in(batch.recent.context_of(batch.recent.segments[i++]));
      const int64_t dropped = std::ssize(all) - std::ssize(kept);
      ASSERT_LE(dropped, first_read(segment.position + 1, window));
      for (size_t key = 0; key < kept.size(); ++key)
        ASSERT_EQ(recent_.at(kept[key]), slots_[all[dropped + key]].digest);
    }
  }

  std::vector<Slot> slots_;
  std::vector<std::optional<uint64_t>> recent_;
  std::vector<uint64_t> states_;
};

Request request(int64_t id, Tokens prompt, int64_t samples, int64_t max_new_tokens) {
  Request made{id, std::move(prompt), {}, max_new_tokens, {}, {}};
  for (int64_t i = 0; i < samples; ++i) made.keys.push_back(RandomKey(id).child(i));
  return made;
}

// What the fake model writes with no cache and no batch.
Tokens alone(const Request& asked, int64_t sample, int64_t max_sequence_tokens) {
  uint64_t digest = 1;
  for (const Token token : asked.prompt) digest = absorb(digest, token);
  Tokens tokens;
  for (auto position = std::ssize(asked.prompt); position < max_sequence_tokens; ++position) {
    const int64_t token =
        FakeModel::next_token(digest, asked.keys[sample].child(position).uniform());
    tokens.push_back(static_cast<Token>(token));
    digest = absorb(digest, token);
    if (token == 0 || std::ssize(tokens) == asked.max_new_tokens) break;
  }
  return tokens;
}

TEST(Scheduler, EverySampleSeesItsOwnContextUnderAnyLimits) {
  int64_t preemptions = 0;
  for (int64_t seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const SamplerLimits limits{160,
                               dice.pick({1, 32, 50, 96}),
                               dice.pick({0, 300, 600, 9000}),
                               dice.pick({1, 7, 64, 500}),
                               dice.pick({1, 3, 4, 64}),
                               dice.pick({0, 300, 9000})};
    const int64_t window = dice.pick({0, 0, 1, 20, 65});
    Scheduler scheduler(
        limits, {.recurrent_state = seed % 2 == 1, .route_ids_per_token = 1, .window = window});
    const Tokens common = dice.tokens(dice.pick({0, 32, 70, 96}), 50);
    std::vector<Request> requests;
    size_t total = 0;
    for (int64_t id = dice.between(1, 6); id > 0; --id) {
      Tokens prompt = common;
      for (const Token token : dice.tokens(dice.between(common.empty(), 63), 50))
        prompt.push_back(token);
      requests.push_back(
          request(std::ssize(requests), prompt, dice.between(1, 5), dice.between(1, 80)));
      requests.back().stop.ids = {0};
      total += requests.back().keys.size();
      scheduler.submit(requests.back());
    }
    const auto samples = FakeModel(window).run(scheduler, limits);
    ASSERT_EQ(samples.size(), total) << "seed " << seed;
    for (const auto& [key, sample] : samples) {
      ASSERT_EQ(sample.tokens, alone(requests[key.first], key.second, 160)) << "seed " << seed;
      RouteRecord read(requests[key.first].prompt.begin(), requests[key.first].prompt.end());
      read.insert(read.end(), sample.tokens.begin(), sample.tokens.end() - 1);
      EXPECT_EQ(sample.routes, read);
      EXPECT_EQ(sample.finish == Finish::kStop, sample.tokens.back() == 0);
    }
    preemptions += scheduler.counts().preemptions;
  }
  EXPECT_GT(preemptions, 100);
}

TEST(Scheduler, LongSamplesHoldOnlyTheirWindowsAndTheirPromptIsStillReused) {
  const SamplerLimits limits{3000, 32, 20'000, 100, 4, /*window_tokens=*/1024};
  FakeModel model(100);
  Scheduler scheduler(limits, {.window = model.window});
  ASSERT_EQ(scheduler.cache_size().window_tiles * kTileSlots, 1024);
  const Tokens prompt = Dice(0).tokens(2000, 50);
  scheduler.submit(request(0, prompt, 4, 1));
  model.run(scheduler, limits);
  scheduler.submit(request(1, prompt, 4, 1000));
  EXPECT_EQ(model.run(scheduler, limits).at({1, 3}).tokens.size(), 1000);
  EXPECT_EQ(scheduler.counts().preemptions, 0);
  EXPECT_EQ(scheduler.counts().computed_tokens, 2000 + 2000 % 32 + 4 * 999);
}

// A host commits only the pages that are written.
TEST(Scheduler, ALongSampleWritesToOnlyAWindowOfALargePool) {
  Scheduler scheduler({3000, 32, 3000, 100, 1, /*window_tokens=*/3000}, {.window = 100});
  scheduler.submit(request(0, {1}, 1, 2000));
  int64_t last_slot = 0;
  while (!scheduler.idle()) {
    last_slot = std::max(last_slot, scheduler.plan(0).batch.recent.slots.at(0));
    scheduler.accept(std::vector<DrawnToken>(1));
  }
  EXPECT_LT(last_slot, 100 + kLargestKeyBlock + 32);
}

TEST(Scheduler, ParkedContinuedAndCancelledSamplesLeaveEveryOtherItsContext) {
  for (int64_t seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const SamplerLimits limits{160,
                               dice.pick({32, 64}),
                               dice.pick({0, 300, 9000}),
                               dice.pick({7, 500}),
                               dice.pick({1, 3, 64}),
                               dice.pick({0, 9000})};
    FakeModel model(dice.pick({0, 9}));
    Scheduler scheduler(limits, {.recurrent_state = seed % 2 == 1, .window = model.window});
    std::vector<Tokens> prompts{dice.tokens(dice.between(1, 40), 50), dice.tokens(33, 50)};
    for (int turn = 0; turn < 4; ++turn) {
      scheduler.submit(request(99, prompts[0], 2, 50));
      for (int pass = 0; pass < turn; ++pass)
        scheduler.accept(model.forward(scheduler.plan(1), scheduler));
      scheduler.cancel(99);
      std::vector<Request> requests;
      for (const Tokens& prompt : std::exchange(prompts, {})) {
        requests.push_back(
            request(std::ssize(requests), prompt, dice.between(1, 2), dice.between(1, 15)));
        requests.back().stop.ids = {0};
        requests.back().may_continue = true;
        scheduler.submit(requests.back());
      }
      for (const auto& [key, sample] : model.run(scheduler, limits)) {
        const Request& asked = requests.at(key.first);
        ASSERT_EQ(sample.tokens, alone(asked, key.second, 160)) << "seed " << seed;
        Tokens& next = prompts.emplace_back(asked.prompt);
        next.insert(next.end(), sample.tokens.begin(), sample.tokens.end());
        next.resize(next.size() + dice.between(0, 9), 7);
      }
    }
  }
}

const SamplerLimits kRoomy{256, 32, 8192, 2048, 256};

TEST(Scheduler, ComputesAPromptOnceForItsGroup) {
  for (const bool recurrent : {false, true}) {
    Scheduler scheduler(kRoomy, {recurrent});
    scheduler.submit(request(0, Dice(1).tokens(75, 50), 8, 10));
    EXPECT_EQ(FakeModel().run(scheduler, kRoomy).size(), 8);
    EXPECT_EQ(scheduler.counts().computed_tokens, 75 + 8 * 9);
  }
}

TEST(Scheduler, FaultRefitAPrefixIsReusedOnlyUnderTheSameWeights) {
  Scheduler scheduler(kRoomy);
  FakeModel model;
  const auto cost = [&] {
    const int64_t before = scheduler.counts().computed_tokens;
    scheduler.submit(request(0, Dice(1).tokens(75, 50), 1, 1));
    model.run(scheduler, kRoomy);
    return scheduler.counts().computed_tokens - before;
  };
  EXPECT_EQ(cost(), 75);
  EXPECT_EQ(cost(), 75 - 64);
  ++model.version;
  EXPECT_EQ(cost(), 75);
}

TEST(Scheduler, ASequenceInFlightIsComputedAgainUnderNewWeights) {
  Scheduler scheduler(kRoomy);
  FakeModel model;
  scheduler.submit(request(0, Dice(1).tokens(40, 50), 2, 5));
  scheduler.accept(model.forward(scheduler.plan(model.version), scheduler));
  ++model.version;
  const auto samples = model.run(scheduler, kRoomy);
  EXPECT_EQ(samples.at({0, 1}).tokens.size(), 5);
  EXPECT_EQ(samples.at({0, 1}).turns[0].weight_version, 1);
}

TEST(Scheduler, FaultRefitACacheThatOutlastsAnUpdateServesOnlyItsOwnSequence) {
  Scheduler scheduler(kRoomy, {.outlasts_updates = true});
  Request asked = request(0, Dice(1).tokens(70, 50), 1, 3);
  asked.may_continue = true;
  const auto run_pass = [&](int64_t version) {
    const Work work = scheduler.plan(version);
    scheduler.accept(std::vector<DrawnToken>(work.draws.size()));
    return work.batch.rows();
  };
  scheduler.submit(asked);
  EXPECT_EQ(run_pass(1), 70);
  EXPECT_EQ(run_pass(2), 1);
  EXPECT_EQ(run_pass(2), 1);
  asked.prompt.resize(80);  // Its three tokens were 0.
  scheduler.submit(asked);
  EXPECT_EQ(run_pass(2), 80);
}

Request served(int64_t id, Tokens prompt, int64_t samples, int64_t max_new_tokens) {
  Request made = request(id, std::move(prompt), samples, max_new_tokens);
  made.shares_fairly = true;
  return made;
}

TEST(Scheduler, FairShareChangesNoSampleUnderAnyLimitsAndArrivals) {
  for (int64_t seed = 0; seed < 400; ++seed) {
    Dice dice(seed);
    const SamplerLimits limits{160, dice.pick({32, 64}), dice.pick({0, 300, 600, 9000}),
                               dice.pick({1, 7, 64, 500}), dice.pick({1, 3, 4, 16})};
    Scheduler scheduler(limits, {.recurrent_state = seed % 2 == 1});
    FakeModel model;
    std::vector<Request> requests;
    int64_t unfinished = 0;
    for (int64_t pass = 0; requests.size() < 12 || !scheduler.idle(); ++pass) {
      ASSERT_LT(pass, 100'000) << "seed " << seed;
      while (requests.size() < 12 && (scheduler.idle() || dice.between(0, 3) == 0)) {
        Request& next = requests.emplace_back(
            request(std::ssize(requests), dice.tokens(dice.pick({1, 5, 40, 140}), 50),
                    dice.pick({1, 1, 2, 20}), dice.pick({1, 4, 60})));
        next.stop.ids = {0};
        next.may_continue = dice.between(0, 1) == 0;
        next.shares_fairly = seed % 3 > 0 || dice.between(0, 1) == 0;
        unfinished += std::ssize(next.keys);
        scheduler.submit(next);
      }
      const Work work = scheduler.plan(1);
      ASSERT_GT(work.batch.rows(), 0) << "seed " << seed;
      ASSERT_LE(work.batch.rows(), limits.max_batch_tokens);
      ASSERT_LE(std::ssize(work.batch.attention.segments), limits.max_batch_sequences);
      for (const Completion& done : scheduler.accept(model.forward(work, scheduler))) {
        ASSERT_EQ(done.sample.tokens, alone(requests[done.request_id], done.index, 160));
        --unfinished;
      }
    }
    EXPECT_EQ(unfinished, 0) << "seed " << seed;
  }
}

std::vector<Completion> run_pass(Scheduler& scheduler) {
  return scheduler.accept(std::vector<DrawnToken>(scheduler.plan(1).draws.size()));
}

// Until it first finishes a sample.
int64_t passes_for(Scheduler& scheduler, const Request& asked) {
  scheduler.submit(asked);
  int64_t passes = 1;
  while (std::ranges::count(run_pass(scheduler), asked.id, &Completion::request_id) == 0) ++passes;
  return passes;
}

struct Load {
  int64_t requests, prompt_tokens, samples;
  bool shares_fairly = true;

  void submit_to(Scheduler& scheduler, int64_t max_new_tokens) const {
    for (int64_t id = 0; id < requests; ++id) {
      Request large = request(id, Dice(id).tokens(prompt_tokens, 50), samples, max_new_tokens);
      large.shares_fairly = shares_fairly;
      scheduler.submit(large);
    }
  }
};

TEST(Scheduler, ASmallRequestWaitsForNoLargeOneToFinish) {
  for (const Load load : {Load{1, 20, 128}, Load{7, 20, 128}, Load{200, 20, 1}, Load{1, 1500, 1},
                          Load{30, 1500, 1}}) {
    for (const int64_t cache_tokens : {0, 4096, 40'000}) {
      for (const bool recurrent : {false, true}) {
        Scheduler scheduler({2048, 32, cache_tokens, 64, 16}, {recurrent});
        load.submit_to(scheduler, 500);
        for (int pass = 0; pass < 5; ++pass) run_pass(scheduler);
        EXPECT_LE(passes_for(scheduler, served(999, {1, 2, 3}, 1, 1)), 3)
            << load.requests << " x " << load.samples << " in " << cache_tokens;
        EXPECT_LE(passes_for(scheduler, served(998, {4, 5, 6}, 1, 20)), 2 * 20 + 3)
            << load.requests << " x " << load.samples << " in " << cache_tokens;
      }
    }
  }
}

TEST(Scheduler, ARequestWithNoLimitOfItsOwnGetsItsShareBesideAFullBatch) {
  for (const Load load : {Load{1, 20, 128}, Load{16, 20, 1}, Load{3, 1500, 1}}) {
    Scheduler scheduler({2048, 32, 40'000, 64, 16});
    load.submit_to(scheduler, 500);
    for (int pass = 0; pass < 5; ++pass) run_pass(scheduler);
    Request brief = served(999, {1, 2, 3}, 1, 2048);
    brief.stop.ids = {0};
    EXPECT_LE(passes_for(scheduler, brief), 3);
  }
}

TEST(Scheduler, TheEnginesRolloutsAndAServersRequestsLeaveEachOtherRoom) {
  const SamplerLimits limits{2048, 32, 100'000, 64, 16};
  Scheduler training(limits);
  Load{20, 20, 8, /*takes_turns=*/false}.submit_to(training, 500);
  run_pass(training);
  EXPECT_EQ(passes_for(training, served(999, {1, 2, 3}, 1, 10)), 10);

  Scheduler serving(limits);
  Load{100, 20, 8}.submit_to(serving, 500);
  run_pass(serving);
  EXPECT_EQ(passes_for(serving, request(999, {1, 2, 3}, 12, 10)), 10);
}

TEST(Scheduler, AFloodOfLikeRequestsCostsNoMoreUnderFairShareThanInOrder) {
  const auto cost = [](bool shares_fairly) {
    Scheduler scheduler({512, 32, 16 * (512 + 96), 256, 16});
    Dice dice(1);
    for (int64_t id = 0; id < 200; ++id) {
      Tokens prompt = Dice(id / 8).tokens(100, 50);
      Request episode = request(id, prompt, 1, dice.between(150, 400));
      episode.shares_fairly = shares_fairly;
      scheduler.submit(episode);
    }
    int64_t passes = 0;
    for (; !scheduler.idle(); ++passes) run_pass(scheduler);
    return std::pair(passes, scheduler.counts().computed_tokens);
  };
  const auto [passes, tokens] = cost(/*takes_turns=*/true);
  const auto [passes_in_order, tokens_in_order] = cost(/*takes_turns=*/false);
  EXPECT_LE(passes, passes_in_order * 101 / 100);
  EXPECT_LE(tokens, tokens_in_order * 101 / 100);
}

TEST(Scheduler, AStreamOfSmallRequestsStallsNoLargeOne) {
  for (const bool recurrent : {false, true}) {
    Scheduler scheduler({2048, 32, 0, 64, 4}, {recurrent});
    int64_t id = 1;
    scheduler.submit(served(id++, {1, 2, 3}, 1, 3));
    scheduler.submit(served(0, Dice(1).tokens(2000, 50), 1, 40));
    while (std::ranges::count(run_pass(scheduler), 0, &Completion::request_id) == 0) {
      scheduler.submit(served(id++, {1, 2, 3}, 1, 3));
      ASSERT_LT(id, 5000);
    }
  }
}

TEST(StopRule, FindsAStringThatSpansTokensOrEndsInsideOne) {
  const std::vector<std::string> pieces{"a", "</", "ans", "wer>!", "b"};
  const StopRule rule{{}, {"</answer>"}, [&](std::span<const Token> ids) {
                        std::string text;
                        for (const Token id : ids) text += pieces[id];
                        return text;
                      }};
  EXPECT_FALSE(rule.ends(Tokens{0, 1, 2}));
  EXPECT_TRUE(rule.ends(Tokens{0, 1, 2, 3}));
  EXPECT_FALSE(rule.ends(Tokens{1, 4, 2, 3}));
}

}  // namespace
}  // namespace samestep
