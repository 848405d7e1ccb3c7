#include "run/run.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <list>

#include "bindings.h"
#include "commands/evaluate.h"
#include "custom_functions.h"
#include "ops/buffers.h"
#include "rollout/service.h"
#include "store.h"
#include "task.h"

namespace py = pybind11;
using namespace py::literals;

// Objects that refer to Python are made and destroyed with the GIL held.
namespace samestep {
namespace {

// Wraps a samestep._run.reporter.Reporter.
class PythonObserver final : public Observer {
 public:
  explicit PythonObserver(py::object reporter) : reporter_(std::move(reporter)) {}

  void on_step(int64_t step, const Metrics& metrics) override {
    call(reporter_, "on_step", step, metrics);
  }
  bool wants_stop() override { return call<bool>(reporter_, "wants_stop"); }
  void on_refit(int64_t step) override { call(reporter_, "on_refit", step); }
  void on_rollouts(int64_t step, std::span<const Group> groups) override {
    call(reporter_, "on_rollouts", step, std::vector(groups.begin(), groups.end()));
  }
  void on_dropped(int64_t step, std::span<const Dropped> prompts) override {
    constexpr std::array kReasons{"equal_rewards", "surplus", "too_old"};
    std::vector<std::pair<int64_t, std::string>> rows;
    for (const auto& [row, reason] : prompts)
      rows.emplace_back(row, kReasons[static_cast<size_t>(reason)]);
    call(reporter_, "on_dropped", step, rows);
  }
  void on_progress(const std::string& phase, int64_t done, int64_t total) override {
    call(reporter_, "on_progress", phase, done, total);
  }
  void on_notice(const std::string& text) override {
    const py::gil_scoped_acquire gil;
    call(reporter_, "on_notice", as_text(text));
  }

 private:
  py::object reporter_;
};

// Wraps a samestep._run.identity.provenance.Provenance.
class PythonProvenance final : public Provenance {
 public:
  explicit PythonProvenance(py::object provenance) : provenance_(std::move(provenance)) {}

  std::string record() override { return call<std::string>(provenance_, "record"); }
  Review review(const std::string& info) override {
    Review found;
    auto parts =
        std::tie(found.recipe, found.changes, found.has_other_rows, found.renumbered, found.notice);
    using Texts = std::map<std::string, std::string>;
    parts =
        call<std::tuple<Texts, std::vector<std::string>, bool, std::vector<int64_t>, std::string>>(
            provenance_, "review", info);
    return found;
  }

 private:
  py::object provenance_;
};

// The engine quotes a failed save's cause to the user.
void save_tokenizer(const py::object& text, const std::filesystem::path& folder) {
  const py::gil_scoped_acquire gil;
  try {
    call(text, "save", folder);
  } catch (const py::error_already_set& error) {
    throw RunError("the tokenizer's files in ", folder.string(), ": ", message_of(error));
  }
}

// From a samestep._ranks.ranks.Ranks, or None for one rank. Both must outlive the result.
Cluster cluster_of(const py::object& ranks, PythonStore& store) {
  Cluster cluster;
  cluster.store = store.exists() ? &store : nullptr;
  if (ranks.is_none()) return cluster;
  cluster.ranks = ranks.attr("size").cast<int64_t>();
  cluster.rank = ranks.attr("rank").cast<int64_t>();
  cluster.ranks_on_host = ranks.attr("on_host").cast<int64_t>();
  cluster.make_groups = [&ranks](const Partition& partition) {
    return call<std::string>(ranks, "make_groups", partition);
  };
  cluster.report_lost_contact = [&ranks](const std::string& symptom) {
    const py::gil_scoped_acquire gil;
    call(ranks, "suspect", as_text(symptom));
  };
  return cluster;
}

void follow_rank_0(const std::string& config, const py::object& ranks, const py::object& text,
                   py::object store, const py::object& functions) {
  PythonStore own_store(std::move(store));
  const Cluster cluster = cluster_of(ranks, own_store);
  const RunConfig parsed = config_with_functions(config, functions);
  const py::gil_scoped_release released;
  follow(parsed, cluster, detokenizer_of(text));
}

// Owns what an Edge points to.
class PythonEdge {
 public:
  PythonEdge(const py::object& train, const py::object& validation, py::object reporter,
             py::object text, py::object ranks, py::object service, py::object store)
      : observer_(std::move(reporter)),
        text_(std::move(text)),
        ranks_(std::move(ranks)),
        service_(std::move(service)),
        store_(std::move(store)) {
    edge_.cluster = cluster_of(ranks_, store_);
    edge_.train = wrap(train);
    if (!validation.is_none()) edge_.validation = wrap(validation);
    edge_.observer = &observer_;
    edge_.service = service_.cast<Service*>();
    edge_.detokenize = detokenizer_of(text_);
    edge_.save_tokenizer = [this](const std::filesystem::path& folder) {
      save_tokenizer(text_, folder);
    };
  }
  PythonEdge(const PythonEdge&) = delete;
  PythonEdge& operator=(const PythonEdge&) = delete;

  const Edge& edge() const { return edge_; }

 private:
  Task wrap(const py::object& split) {
    if (py::hasattr(split, "sequences")) return {.demonstrations = &rows_.emplace_back(split)};
    return tasks_.emplace_back(split).task();
  }

  std::list<PythonTask> tasks_;
  std::list<PythonDemonstrations> rows_;
  PythonObserver observer_;
  py::object text_;
  py::object ranks_;
  py::object service_;
  PythonStore store_;
  Edge edge_;
};

class PythonRun {
 public:
  PythonRun(const std::string& config, const py::object& train, const py::object& validation,
            py::object reporter, py::object text, py::object ranks, py::object service,
            py::object store, py::object provenance, py::object functions)
      : edge_(train, validation, std::move(reporter), std::move(text), std::move(ranks),
              std::move(service), std::move(store)),
        provenance_(std::move(provenance)),
        functions_(std::move(functions)) {
    RunConfig parsed = config_with_functions(config, functions_);
    const py::gil_scoped_release released;
    Edge edge = edge_.edge();
    edge.provenance = &provenance_;
    run_ = std::make_unique<Run>(std::move(parsed), std::move(edge));
  }

  Run& run() const {
    if (!run_) throw py::value_error("The run is closed.");
    return *run_;
  }
  // Frees the weights and the checkpoint folder's lock, whoever still refers to this object.
  // The process may go on to another run, whose plan would count the idle memory as taken.
  void close() {
    run_.reset();
    release_recycled_memory();
  }

 private:
  PythonEdge edge_;
  PythonProvenance provenance_;
  py::object functions_;
  std::unique_ptr<Run> run_;
};

void check_prompts(const std::string& config, const py::object& train, const py::object& validation,
                   py::object text) {
  const py::none none;
  const PythonEdge edge(train, validation, none, std::move(text), none, none, none);
  check_data(parse_run_config(config), edge.edge());
}

py::dict as_dict(const PromptMean& value) {
  return py::dict("mean"_a = value.mean, "standard_error"_a = value.standard_error,
                  "prompts"_a = value.prompts);
}

py::dict as_dict(const ScoreSummary& summary) {
  const py::dict pass_at_k;
  for (const auto& [k, value] : summary.pass_at_k) pass_at_k[py::int_(k)] = as_dict(value);
  return py::dict("pass_at_k"_a = pass_at_k, "score"_a = as_dict(summary.score));
}

py::dict as_dict(const Evaluation& found) {
  const py::dict functions;
  for (const auto& [name, summary] : found.functions) functions[as_text(name)] = as_dict(summary);
  return py::dict("prompts"_a = found.prompts, "samples"_a = found.samples,
                  "unscored_samples"_a = found.unscored_samples,
                  **as_dict(static_cast<const ScoreSummary&>(found)), "functions"_a = functions,
                  "length"_a = as_dict(found.length),
                  "truncation_rate"_a = as_dict(found.truncation_rate),
                  "groups_with_gradient"_a = as_dict(found.groups_with_gradient));
}

// The findings, their groups, and the signal that stopped it or 0.
py::tuple evaluate_policy(const std::string& config, const py::object& train,
                          const py::object& validation, py::object reporter, py::object text,
                          py::object ranks, py::object service,
                          const std::optional<std::string>& success) {
  const PythonEdge edge(train, validation, std::move(reporter), std::move(text), std::move(ranks),
                        std::move(service), py::none());
  auto [found, groups, signal] = [&] {
    const py::gil_scoped_release released;
    return evaluate(parse_run_config(config), edge.edge(), success);
  }();
  return py::make_tuple(as_dict(found), std::move(groups), signal);
}

}  // namespace

void bind_run(py::module_& module) {
  py::class_<Outcome>(module, "Outcome")
      .def_property_readonly("finished",
                             [](const Outcome& outcome) { return outcome.ending == Ending::kDone; })
      .def_readonly("signal", &Outcome::signal)
      .def_readonly("step", &Outcome::step)
      .def_readonly("cause", &Outcome::cause)
      .def_readonly("checkpoint", &Outcome::checkpoint);
  py::class_<PythonRun>(module, "Run")
      .def(py::init<const std::string&, const py::object&, const py::object&, py::object,
                    py::object, py::object, py::object, py::object, py::object, py::object>())
      .def_property_readonly("step", [](const PythonRun& self) { return self.run().step(); })
      .def_property_readonly("last_step",
                             [](const PythonRun& self) { return self.run().last_step(); })
      .def_property_readonly("log_dir", [](const PythonRun& self) { return self.run().log_dir(); })
      .def_property_readonly("saved_step",
                             [](const PythonRun& self) { return self.run().saved_step(); })
      .def_property_readonly("kernels", [](const PythonRun& self) { return self.run().kernels(); })
      .def(
          "train",
          [](const PythonRun& self, const std::string& log_dir) {
            return self.run().train(log_dir);
          },
          py::call_guard<py::gil_scoped_release>())
      .def("close", &PythonRun::close, py::call_guard<py::gil_scoped_release>());
  module.def("follow", follow_rank_0);
  module.def("check_prompts", check_prompts);
  module.def("evaluate", evaluate_policy);
}

}  // namespace samestep
