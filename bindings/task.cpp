#include "task.h"

namespace py = pybind11;

namespace samestep {
namespace {

template <class T>
T field(py::handle item, const char* name) {
  return item.attr(name).cast<T>();
}

std::string error_of(py::handle item) { return as_utf8(item.attr("error")); }

// Of a samestep._environments.rewards.weighted_sum.Score. A plain number, or None, has none.
std::vector<FunctionScore> function_scores_of(py::handle score) {
  std::vector<FunctionScore> scores;
  for (const auto& [name, value] : py::dict(py::getattr(score, "by_function", py::dict())))
    scores.push_back(
        {as_utf8(py::str(name)), value.cast<double>(), score.attr("weights")[name].cast<double>()});
  return scores;
}

// Of a samestep._environments.notes.Notes.
Notes notes_of(py::handle item) {
  Notes notes{{}, item.attr("extras_as_json")().cast<std::string>()};
  for (const auto& [name, value] : py::dict(item.attr("measurements")))
    notes.measurements.push_back({as_utf8(py::str(name)), value.cast<double>()});
  return notes;
}

// Of a samestep._environments.rewards.weighted_sum.GroupResult.
GroupScores group_scores_of(py::handle item) {
  GroupScores result{field<int64_t>(item, "ticket"), {}, error_of(item)};
  for (const py::handle notes : item.attr("notes")) result.notes.push_back(notes_of(notes));
  for (const py::handle score : item.attr("scores")) {
    result.scores.push_back(score.cast<std::optional<double>>());
    result.function_scores.push_back(function_scores_of(score));
  }
  return result;
}

Observation observation_of(py::handle item) {
  return {field<int64_t>(item, "ticket"),
          field<Tokens>(item, "token_ids"),
          field<double>(item, "reward"),
          field<bool>(item, "done"),
          error_of(item),
          field<std::vector<std::string>>(item, "stop_strings"),
          function_scores_of(item.attr("reward")),
          notes_of(item.attr("notes"))};
}

Trajectory trajectory_of(py::handle item) {
  Trajectory trajectory{field<int64_t>(item, "ticket"), {},
                        field<double>(item, "reward"),  field<bool>(item, "masked"),
                        field<bool>(item, "truncated"), error_of(item)};
  for (const py::handle turn : item.attr("turns")) {
    trajectory.turns.push_back({field<Tokens>(turn, "prompt_ids"), field<Tokens>(turn, "token_ids"),
                                field<std::vector<float>>(turn, "logprobs"),
                                field<bool>(turn, "invalid_tool_call"),
                                field<bool>(turn, "malformed_thinking")});
  }
  return trajectory;
}

// An answer that cannot be read, such as an id beyond 32 bits, costs only its own episode.
template <class Answer>
void read_all(const py::object& items, Answer (*read)(py::handle), std::vector<Answer>& into) {
  for (const py::handle item : items) {
    try {
      into.push_back(read(item));
    } catch (const py::cast_error&) {
      into.push_back({.episode_id = field<int64_t>(item, "ticket"),
                      .error = "the environment's answer holds a value of the wrong type"});
    }
  }
}

}  // namespace

std::vector<Tokens> PythonDemonstrations::sequences(int64_t row) const {
  return call<std::vector<Tokens>>(rows_, "sequences", row);
}

PythonTask::PythonTask(py::object task)
    : task_(std::move(task)),
      tokens_(task_.attr("tokens")),
      offsets_(task_.attr("offsets")),
      is_multi_turn_(field<bool>(task_, "has_counterpart")) {}

std::vector<GroupScores> PythonTask::collect(double wait_seconds) {
  const py::gil_scoped_acquire gil;
  std::vector<GroupScores> results;
  for (const py::handle item : task_.attr("collect")(wait_seconds))
    results.push_back(group_scores_of(item));
  return results;
}

void PythonTask::begin(const EpisodeStart& start) {
  call(task_, "begin", start.episode_id, start.group, start.row, start.seed,
       start.filter.temperature, start.filter.top_p, start.max_new_tokens);
}

EnvironmentEvents PythonTask::poll(double wait_seconds) {
  const py::gil_scoped_acquire gil;
  const py::tuple answers = task_.attr("poll")(wait_seconds);
  EnvironmentEvents events;
  read_all(answers[0], observation_of, events.observations);
  read_all(answers[1], trajectory_of, events.trajectories);
  return events;
}

}  // namespace samestep
