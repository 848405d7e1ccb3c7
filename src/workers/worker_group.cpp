#include "workers/worker_group.h"

#include "workers/stop_signals.h"

namespace samestep {
namespace {

enum class Status : uint8_t { kDone, kRefused, kFailed };

struct Reply {
  int64_t rank = 0;
  Status status = Status::kDone;
  int signal = 0;     // That the rank has received.
  std::string bytes;  // Its result, or its error.
};

auto fields(Reply& reply) { return std::tie(reply.rank, reply.status, reply.signal, reply.bytes); }

Reply attempt(const Worker& worker, const std::function<std::string()>& command) {
  Reply reply;
  try {
    reply.bytes = command();
  } catch (const InputError& error) {
    reply = {0, Status::kRefused, 0, error.what()};
  } catch (const RunError& error) {
    reply = {0, Status::kFailed, 0, error.what()};
  }
  reply.rank = worker.rank();
  reply.signal = StopSignals::received();
  return reply;
}

void throw_if_failed(const Reply& reply) {
  if (reply.status == Status::kDone) return;
  const std::string message =
      reply.rank == 0 ? reply.bytes : concat("On rank ", reply.rank, ": ", reply.bytes);
  if (reply.status == Status::kRefused) throw InputError(message);
  throw RunError(message);
}

template <class Result, class Argument>
std::string execute(Worker& worker, Result (Worker::*command)(Argument),
                    std::string_view argument) {
  return to_wire((worker.*command)(from_wire<std::decay_t<Argument>>(argument)));
}

}  // namespace

std::vector<std::string> WorkerGroup::run_on_ranks(const std::vector<std::string>& arguments,
                                                   const std::function<void()>& run_own) {
  if (std::exchange(in_command_, true)) throw LostContact("An earlier command never finished.");
  group_.exchange(arguments);
  const Reply own = attempt(own_, [&] {
    run_own();
    return std::string();
  });
  const std::vector<std::string> messages = group_.exchange(std::vector<std::string>(ranks()));
  in_command_ = false;

  throw_if_failed(own);
  std::vector<std::string> results;
  for (int64_t rank = 1; rank < ranks(); ++rank) {
    std::string_view bytes = messages[rank];
    auto reply = from_wire<Reply>(bytes);
    if (reply.signal != 0) StopSignals::pass_on(reply.signal);
    throw_if_failed(reply);
    results.push_back(std::move(reply.bytes));
  }
  return results;
}

WorkerGroup::~WorkerGroup() {
  if (ranks() == 1 || in_command_) return;
  try {
    group_.exchange(std::vector<std::string>(ranks()));  // An empty command ends `follow`.
  } catch (const LostContact&) {
    return;  // They have gone already.
  }
}

void WorkerGroup::follow(Worker& worker) {
  const RankGroup& group = worker.trains() ? worker.trainers() : worker.samplers();
  while (true) {
    std::vector<std::string> messages(group.size());
    const std::string argument = group.exchange(messages)[0];
    if (argument.empty()) return;
    std::string_view bytes = argument;
    const auto wanted = from_wire<size_t>(bytes);
    messages[0] = to_wire(attempt(worker, [&] {
      std::string result;
      size_t number = 0;
      const auto try_one = [&](auto command) {
        if (number++ == wanted) result = execute(worker, command, bytes);
      };
      std::apply([&](auto... commands) { (try_one(commands), ...); }, kCommands);
      return result;
    }));
    group.exchange(messages);
  }
}

}  // namespace samestep
