// Whole runs and a server, on their real threads. `make sanitize-threads` looks for races in them.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>
#include <thread>

#include "commands/inference.h"
#include "core/files.h"
#include "core/xxh64.h"
#include "dice.h"
#include "map_store.h"
#include "rollout/service.h"
#include "run/run.h"
#include "temp_folder.h"
#include "thread_ranks.h"
#include "throws_saying.h"
#include "tiny_folder.h"

namespace samestep {
namespace {

constexpr int64_t kPerStep = 3;
constexpr int64_t kSteps = 6;
constexpr int64_t kDatasetRows = kPerStep * kSteps;

void wait_until_open(const Service& service) {
  while (service.max_tokens() == 0 && !service.is_closed())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

Service::Query streamed(Tokens prompt, int64_t tokens) {
  Service::Query query;
  query.prompt = std::move(prompt);
  query.max_new_tokens = tokens;
  query.seed = 1;
  query.streams = true;
  return query;
}

// Rank 0 trains, and keeps the others sampling from a second thread.
class ThreadedRun final : public Observer {
 public:
  ThreadedRun(SamplerKind sampler, int64_t lag) {
    write_tiny_model(folder_.path(), "llama");
    config.model_folder = folder_.path();
    config.max_num_steps = kSteps;
    config.rollout_groups_per_step.reset();
    config.rollout.num_prompts_per_step = kPerStep;
    config.rollout.num_generations_per_prompt = 2;
    config.generation.max_new_tokens = 10;
    config.generation.limits.max_sequence_tokens = 16;
    config.generation.limits.max_batch_sequences = 4;
    config.learner.optimizer.lr_schedule = {{.from = 1e-2}};
    config.validation.val_period = 4;
    config.checkpointing.checkpoint_dir = folder_ / "checkpoints";
    config.checkpointing.save_period = 2;
    config.parallel.sampler_ranks = 2;
    config.async_grpo.sampler = sampler;
    config.async_grpo.max_trajectory_age_steps = lag;
    config.async_grpo.max_inflight_prompts = 2 * kPerStep;
  }

  Outcome train() {
    Outcome outcome;
    run_ranks_as_threads(1 + config.parallel.sampler_ranks, [&](Cluster cluster) {
      cluster.store = store;
      if (cluster.rank > 0) return follow(config, cluster, {});
      outcome = lead(cluster);
    });
    return outcome;
  }

  RunConfig config;
  BlobStore* store = nullptr;
  Service* service = nullptr;
  std::function<void(const Group&)> at_scoring = [](const Group&) {};
  std::function<bool()> withholds_scores = [] { return false; };
  Counts settled_rows;
  int64_t greatest_age = 0;
  int64_t scored_on_the_lane = 0;

 private:
  struct Withholding final : Scorer {
    Withholding(Scorer& inner, std::function<bool()> withholds)
        : inner(inner), withholds(std::move(withholds)) {}
    void submit(int64_t job_id, const Group& group) override { inner.submit(job_id, group); }
    std::vector<GroupScores> collect(double seconds) override {
      if (!withholds()) return inner.collect(seconds);
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
      return {};
    }
    Scorer& inner;
    std::function<bool()> withholds;
  };

  Outcome lead(const Cluster& cluster) {
    std::vector<Tokens> rows(kDatasetRows);
    for (Token row = 0; row < kDatasetRows; ++row) rows[row].assign(1 + row % 5, row);
    const PromptList prompts(rows), held_out({{7, 7, 8}});
    const auto sum = [](const Group&, const Sample& sample) {
      return std::reduce(sample.tokens.begin(), sample.tokens.end());
    };
    FunctionScorer validation(sum);
    FunctionScorer scores(
        [&, trainer = std::this_thread::get_id()](const Group& group, const Sample& sample) {
          scored_on_the_lane += std::this_thread::get_id() != trainer ? 1 : 0;
          at_scoring(group);
          return sum(group, sample);
        });
    Withholding environment(scores, withholds_scores);
    Edge edge;
    edge.cluster = cluster;
    edge.train = {&prompts, &environment};
    edge.validation = {&held_out, &validation};
    edge.observer = this;
    edge.service = service;
    return Run(config, edge).train();
  }

  void on_rollouts(int64_t step, std::span<const Group> groups) override {
    for (const Group& group : groups) {
      settled_rows.push_back(group.row);
      greatest_age = std::max(greatest_age, step - 1 - group.samples[0].turns[0].weight_version);
    }
  }
  void on_dropped(int64_t /*step*/, std::span<const Dropped> prompts) override {
    for (const Dropped& prompt : prompts) settled_rows.push_back(prompt.row);
  }

  TempFolder folder_;
};

Counts sorted(Counts values) {
  std::ranges::sort(values);
  return values;
}

Counts every_row() {
  Counts rows(kDatasetRows);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

TEST(Threads, WeightsChangeInFlightAndEachPromptIsTrainedOnce) {
  for (const SamplerKind sampler : {SamplerKind::kInOrder, SamplerKind::kWeightFifo}) {
    ThreadedRun run(sampler, /*lag=*/2);
    MapStore store;
    run.store = &store;
    run.config.async_grpo.in_flight_weight_updates = true;
    run.config.async_grpo.min_groups_for_streaming_train = 1;
    EXPECT_EQ(run.train().step, kSteps);
    EXPECT_EQ(sorted(run.settled_rows), every_row());
    EXPECT_EQ(run.scored_on_the_lane, 2 * kDatasetRows);
    EXPECT_GT(run.greatest_age, 0);
    EXPECT_LE(run.greatest_age, 2);
  }
}

// All prompts begin at once, so the second step finds the rest too old, and recalls some.
TEST(Threads, AWindowReplacesInTheStoreWhatItSamplesAgain) {
  ThreadedRun run(SamplerKind::kWindowed, /*lag=*/0);
  MapStore store;
  run.store = &store;
  run.config.async_grpo.max_inflight_prompts = kDatasetRows;
  EXPECT_EQ(run.train().step, 2);
  EXPECT_EQ(sorted(run.settled_rows), every_row());
  EXPECT_EQ(run.scored_on_the_lane, 2 * (kDatasetRows + kPerStep));
  EXPECT_EQ(run.greatest_age, 0);
}

TEST(Threads, WithoutLagTheyGiveTheBytesOfOneThread) {
  ThreadedRun apart(SamplerKind::kInOrder, /*lag=*/0), alone(SamplerKind::kInOrder, /*lag=*/0);
  alone.config.parallel.sampler_ranks = 0;
  const auto masters = [](ThreadedRun& run) {
    run.config.async_grpo.min_groups_for_streaming_train = 1;
    return file_checksum(run.train().checkpoint.value() / "state/master.safetensors");
  };
  EXPECT_EQ(masters(apart), masters(alone));
  EXPECT_EQ(apart.scored_on_the_lane, 2 * kDatasetRows);
  EXPECT_EQ(alone.scored_on_the_lane, 0);
}

TEST(Threads, AFailureInTheBackgroundLoopEndsTheRunAndCostsNoPrompt) {
  ThreadedRun run(SamplerKind::kReadyFirst, /*lag=*/1);
  run.at_scoring = [](const Group& group) {
    if (group.id == 3 * kPerStep) throw RunError("the reward broke");
  };
  EXPECT_TRUE(throws_saying<RunError>({"the reward broke"}, [&] { run.train(); }));
  EXPECT_FALSE(run.settled_rows.empty());
  run.at_scoring = [](const Group&) {};
  EXPECT_EQ(run.train().step, kSteps);
  EXPECT_EQ(sorted(run.settled_rows), every_row());
}

TEST(Threads, AClientIsAnsweredWhileTheRunTrains) {
  ThreadedRun run(SamplerKind::kInOrder, /*lag=*/1);
  Service service(/*max_samples=*/4, /*seed=*/0);
  std::atomic<int64_t> answers = 0;
  run.service = &service;
  run.config.async_grpo.in_flight_weight_updates = true;
  run.withholds_scores = [&] { return answers < 3; };
  std::thread client([&] {
    wait_until_open(service);
    try {
      while (true) {
        const auto unwanted = service.submit(streamed({9}, 12));
        service.submit(streamed({1, 2}, 3));
        for (const Service::Update& update : service.take_updates(1))
          answers += update.finish ? 1 : 0;
        if (unwanted) service.cancel(*unwanted);
      }
    } catch (const RunError&) {
      EXPECT_TRUE(service.is_closed());
    }
  });
  EXPECT_NO_THROW(run.train());
  service.close();
  client.join();
  EXPECT_EQ(sorted(run.settled_rows), every_row());
}

TEST(Threads, ClientsThatShareASchedulerGetWhatEachWouldAlone) {
  constexpr int64_t kClients = 4, kEach = 6, kTokens = 5;
  const TempFolder folder;
  write_tiny_model(folder.path(), "llama");
  const Inference model(folder.path(), Precision::kBfloat16, [](const std::string&) {});
  Service service(/*max_samples=*/2 * kClients * kEach, /*seed=*/0);
  std::thread engine(
      [&] { model.serve(service, {/*max_tokens=*/32, /*max_batch_sequences=*/3, {}}, {}); });
  const auto ask = [&](int64_t seed) {
    wait_until_open(service);
    Dice dice(seed);
    std::map<int64_t, Tokens> wanted;
    while (std::ssize(wanted) < kEach) {
      const Tokens prompt = dice.tokens(dice.between(1, 20), kTinyVocab);
      const int64_t unwanted = service.submit(streamed(prompt, 10)).value();
      const int64_t request = service.submit(streamed(prompt, kTokens)).value();
      wanted[request] =
          model.generate({prompt}, {1, kTokens, {}, 1, {}}, [](int64_t, int64_t) {})[0][0].tokens;
      service.cancel(unwanted);
    }
    return wanted;
  };
  std::vector<std::future<std::map<int64_t, Tokens>>> clients(kClients);
  for (int64_t seed = 0; auto& client : clients)
    client = std::async(std::launch::async, ask, seed++);
  std::map<int64_t, Tokens> wanted, got;
  for (auto& client : clients) wanted.merge(client.get());
  for (bool is_last = false; !is_last;) {
    is_last = service.unfinished() == 0;
    for (const Service::Update& update : service.take_updates(is_last ? 0 : 1))
      std::ranges::copy(update.tokens, std::back_inserter(got[update.request]));
  }
  service.close();
  engine.join();
  EXPECT_EQ(got, wanted);
}

}  // namespace
}  // namespace samestep
