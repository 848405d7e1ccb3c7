#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/wire.h"
#include "workers/worker.h"

namespace samestep {

// Runs Worker methods on a group of ranks, for the controller on rank 0. The other ranks only wait
// for commands, so they are ready to save whenever the controller stops.
class WorkerGroup {
 public:
  WorkerGroup(Worker& own, RankGroup group) : own_(own), group_(std::move(group)) {}
  WorkerGroup(const WorkerGroup&) = delete;
  WorkerGroup& operator=(const WorkerGroup&) = delete;
  // Tells the other ranks to return from `follow`.
  ~WorkerGroup();

  // The other ranks run this, until rank 0 destroys its WorkerGroup.
  static void follow(Worker& worker);

  int64_t ranks() const { return group_.size(); }
  // False once a command has been left unfinished. No other can follow it.
  bool is_whole() const { return !in_command_; }

  // Runs a command on every rank, each with its own argument, and returns their results. If some
  // fail, it throws the first one's error.
  template <class Result, class Argument>
  std::vector<Result> run(Result (Worker::*command)(Argument),
                          std::vector<std::decay_t<Argument>> arguments) {
    return run(command, arguments, [&] { return (own_.*command)(std::move(arguments[0])); });
  }

  // The same, but rank 0 runs `own_part` instead of the command.
  template <class Result, class Argument, class OwnPart>
  std::vector<Result> run(Result (Worker::*command)(Argument),
                          const std::vector<std::decay_t<Argument>>& arguments,
                          const OwnPart& own_part) {
    std::vector<Result> results(1);
    const auto run_own = [&] { results[0] = own_part(); };
    if (ranks() == 1) {
      run_own();
      return results;
    }
    std::vector<std::string> messages(1);
    for (int64_t rank = 1; rank < ranks(); ++rank)
      messages.push_back(to_wire(number_of(command), arguments[rank]));
    for (std::string_view bytes : run_on_ranks(messages, run_own))
      results.push_back(from_wire<Result>(bytes));
    return results;
  }

  // Runs a command with the same argument on every rank.
  template <class Result, class Argument>
  std::vector<Result> run_all(Result (Worker::*command)(Argument),
                              const std::decay_t<Argument>& argument = {}) {
    return run(command, std::vector(ranks(), argument));
  }

 private:
  static constexpr std::tuple kCommands{
      &Worker::load,     &Worker::save,        &Worker::refit,           &Worker::sample,
      &Worker::run_pass, &Worker::update,      &Worker::checksums,       &Worker::usage,
      &Worker::fetch,    &Worker::run_fetched, &Worker::export_adapters, &Worker::run_teacher};

  template <class Command>
  static size_t number_of(Command command) {
    const auto is_it = [&]<class Other>(Other other) {
      if constexpr (std::is_same_v<Other, Command>) return other == command;
      return false;
    };
    size_t number = 0;
    std::apply([&](auto... all) { static_cast<void>(((is_it(all) || (++number, false)) || ...)); },
               kCommands);
    return number;
  }

  // Sends the serialised commands, runs rank 0's part, and returns the other ranks' results.
  std::vector<std::string> run_on_ranks(const std::vector<std::string>& arguments,
                                        const std::function<void()>& run_own);

  Worker& own_;
  RankGroup group_;
  bool in_command_ = false;
};

}  // namespace samestep
