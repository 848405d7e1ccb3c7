#pragma once

#include <pybind11/numpy.h>

#include "bindings.h"
#include "rollout/task.h"

namespace samestep {

// Wraps a samestep._data.DemonstrationSet. It is made and destroyed with the GIL held.
class PythonDemonstrations final : public DemonstrationSource {
 public:
  explicit PythonDemonstrations(pybind11::object rows) : rows_(std::move(rows)) {}

  int64_t size() const override { return call<int64_t>(rows_, "__len__"); }
  Token largest_id() const override { return call<Token>(rows_, "largest_id"); }
  std::vector<Tokens> sequences(int64_t row) const override;

 private:
  pybind11::object rows_;
};

// Wraps a samestep._run.task.Task. It is made and destroyed with the GIL held.
class PythonTask final : public PromptSource, public Scorer, public Environment {
 public:
  explicit PythonTask(pybind11::object task);

  Task task() { return {this, this, is_multi_turn_ ? this : nullptr}; }

  int64_t size() const override { return offsets_.size() - 1; }
  std::span<const Token> prompt(int64_t row) const override {
    return {tokens_.data() + offsets_.data()[row], tokens_.data() + offsets_.data()[row + 1]};
  }

  void submit(int64_t job_id, const Group& group) override { call(task_, "submit", job_id, group); }
  std::vector<GroupScores> collect(double wait_seconds) override;

  bool is_multi_turn(int64_t row) const override { return call<bool>(task_, "plays", row); }
  void begin(const EpisodeStart& start) override;
  void step(int64_t episode_id, std::span<const Token> turn) override {
    call(task_, "step", episode_id, Tokens(turn.begin(), turn.end()));
  }
  void finish(int64_t episode_id) override { call(task_, "finish", episode_id); }
  void abandon(int64_t episode_id) override { call(task_, "abandon", episode_id); }
  void abandon_all() override { call(task_, "abandon_all"); }
  EnvironmentEvents poll(double wait_seconds) override;

 private:
  pybind11::object task_;
  pybind11::array_t<Token, pybind11::array::c_style> tokens_;
  pybind11::array_t<int64_t, pybind11::array::c_style> offsets_;
  bool is_multi_turn_;
};

}  // namespace samestep
