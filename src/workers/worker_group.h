#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/wire.h"
#include "workers/worker.h"

namespace samestep {

// Some ranks' workers, as the controller on rank 0 commands them. The other ranks hold no loop of
// their own: they wait for a command, so whatever stops the controller finds them ready to save.
class WorkerGroup {
 public:
  WorkerGroup(Worker& own, RankGroup group) : own_(own), group_(std::move(group)) {}
  WorkerGroup(const WorkerGroup&) = delete;
  WorkerGroup& operator=(const WorkerGroup&) = delete;
  // Dismisses the other ranks.
  ~WorkerGroup();

  // What the other ranks run, until they are dismissed.
  static void follow(Worker& worker);

  int64_t ranks() const { return group_.size(); }
  // False once a command has been left unfinished. No other can follow it.
  bool is_whole() const { return !in_command_; }

  // Runs a command on every rank, each with its own order, and gives their reports. If some fail,
  // it throws the first one's error.
  template <class Report, class Order>
  std::vector<Report> run(Report (Worker::*command)(Order),
                          std::vector<std::decay_t<Order>> orders) {
    return run(command, orders, [&] { return (own_.*command)(std::move(orders[0])); });
  }

  // With something else in place of rank 0's own part.
  template <class Report, class Order, class OwnPart>
  std::vector<Report> run(Report (Worker::*command)(Order),
                          const std::vector<std::decay_t<Order>>& orders, const OwnPart& own_part) {
    std::vector<Report> reports(1);
    const auto run_own = [&] { reports[0] = own_part(); };
    if (ranks() == 1) {
      run_own();
      return reports;
    }
    std::vector<std::string> messages(1);
    for (int64_t rank = 1; rank < ranks(); ++rank)
      messages.push_back(to_wire(number_of(command), orders[rank]));
    for (std::string_view bytes : converse(messages, run_own))
      reports.push_back(from_wire<Report>(bytes));
    return reports;
  }

  // With the same order for all.
  template <class Report, class Order>
  std::vector<Report> run_all(Report (Worker::*command)(Order),
                              const std::decay_t<Order>& order = {}) {
    return run(command, std::vector(ranks(), order));
  }

 private:
  static constexpr std::tuple kCommands{
      &Worker::load,     &Worker::save,        &Worker::refit,          &Worker::sample,
      &Worker::run_pass, &Worker::update,      &Worker::checksums,      &Worker::usage,
      &Worker::fetch,    &Worker::run_fetched, &Worker::export_adapters};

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

  // Gives the other ranks' reports.
  std::vector<std::string> converse(const std::vector<std::string>& orders,
                                    const std::function<void()>& run_own);

  Worker& own_;
  RankGroup group_;
  bool in_command_ = false;
};

}  // namespace samestep
