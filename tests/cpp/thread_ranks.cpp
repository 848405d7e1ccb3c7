#include "thread_ranks.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <thread>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "core/error.h"
#include "workers/stop_signals.h"

namespace samestep {
namespace {

using Ranks = std::vector<int64_t>;

thread_local CollectiveCalls calls;
thread_local void (*current_recorder)(std::function<void()>) = nullptr;

// One for each group, because a lock that all shared would order their threads, and hide races.
class Mailbox {
 public:
  using Address = std::array<int64_t, 3>;  // The exchange's number, the sender and the receiver.

  void post(const Address& address, std::string bytes) {
    const std::scoped_lock lock(mutex_);
    letters_[address] = std::move(bytes);
    changed_.notify_all();
  }

  std::string take(const Address& address) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::minutes(4),
                      [&] { return is_closed_ || letters_.contains(address); });
    if (!letters_.contains(address)) throw RunError("Rank ", address[1], " of a group is lost");
    return letters_.extract(address).mapped();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Address, std::string> letters_;
  bool is_closed_ = false;
};

class Receiving final : public c10d::Work {
 public:
  explicit Receiving(std::function<void()> receive) : receive_(std::move(receive)) {}
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    std::exchange(receive_, [] {})();
    return true;
  }

 private:
  std::function<void()> receive_;
};

class ThreadGroup final : public c10d::ProcessGroup {
 public:
  // Like NCCL, it takes a device's tensors as they are.
  ThreadGroup(int rank, int size, Mailbox& mailbox) : ProcessGroup(rank, size), mailbox_(mailbox) {
    deviceTypes_.insert(c10::DeviceType::PrivateUse1);
  }

  c10::intrusive_ptr<c10d::Work> alltoall_base(at::Tensor& output, at::Tensor& input,
                                               Ranks& /*received*/, Ranks& sent,
                                               const c10d::AllToAllOptions& /*options*/) override {
    ++calls.all_to_all;
    return start([=, this](int64_t number) {
      post(number, input, sent);
      return join_in(output, number);
    });
  }

  c10::intrusive_ptr<c10d::Work> _allgather_base(
      at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    ++calls.all_gather;
    return start([=, this](int64_t number) {
      const auto* first = static_cast<const char*>(input.data_ptr());
      for (int64_t to = 0; to < getSize(); ++to)
        mailbox_.post({number, getRank(), to}, {first, first + input.nbytes()});
      return join_in(output, number);
    });
  }

  // It adds in an order of its own, as a ring does.
  c10::intrusive_ptr<c10d::Work> _reduce_scatter_base(
      at::Tensor& output, at::Tensor& input,
      const c10d::ReduceScatterOptions& /*options*/) override {
    ++calls.reduce_scatter;
    const int64_t number = exchanges_++;
    post(number, input, Ranks(getSize(), output.numel()));
    return c10::make_intrusive<Receiving>([this, number, output] {
      const std::span sums(output.data_ptr<float>(), output.numel());
      std::ranges::fill(sums, 0);
      std::vector<float> terms(sums.size());
      for (int64_t i = 1; i <= getSize(); ++i) {
        const std::string bytes = mailbox_.take({number, (getRank() + i) % getSize(), getRank()});
        std::memcpy(terms.data(), bytes.data(), sums.size_bytes());
        std::ranges::transform(sums, terms, sums.begin(), std::plus());
      }
    });
  }

 private:
  c10::intrusive_ptr<c10d::Work> start(
      const std::function<c10::intrusive_ptr<c10d::Work>(int64_t number)>& exchange) {
    if (current_recorder == nullptr) return exchange(exchanges_++);
    current_recorder([this, exchange] { exchange(-++replays_)->wait(); });
    return c10::make_intrusive<Receiving>([] {});
  }

  void post(int64_t number, const at::Tensor& input, const Ranks& rows) {
    const size_t row_bytes = input.nbytes() / std::max<int64_t>(input.size(0), 1);
    const auto* next = static_cast<const char*>(input.data_ptr());
    for (int64_t to = 0; to < getSize(); ++to) {
      const char* first = std::exchange(next, next + rows[to] * row_bytes);
      mailbox_.post({number, getRank(), to}, {first, next});
    }
  }

  c10::intrusive_ptr<c10d::Work> join_in(const at::Tensor& output, int64_t number) {
    return c10::make_intrusive<Receiving>([this, number, output] {
      auto* end = static_cast<char*>(output.data_ptr());
      for (int64_t from = 0; from < getSize(); ++from)
        end = std::ranges::copy(mailbox_.take({number, from, getRank()}), end).out;
    });
  }

  Mailbox& mailbox_;
  int64_t exchanges_ = 0;
  int64_t replays_ = 0;
};

class World {
 public:
  ~World() { c10d::unregister_all_process_groups(); }

  std::string join(const Partition& partition, int64_t rank) {
    const Ranks& members = *std::ranges::find_if(
        partition, [&](const Ranks& group) { return std::ranges::count(group, rank) > 0; });
    const auto place = std::ranges::find(members, rank) - members.begin();
    const std::scoped_lock lock(mutex_);
    Mailbox& mailbox = mailboxes_[{partition, members}];
    groups_.push_back(c10::make_intrusive<ThreadGroup>(place, members.size(), mailbox));
    std::string name = concat("threads", groups_.size());
    c10d::register_process_group(name, groups_.back());
    return name;
  }

  void fail(const std::exception_ptr& failure) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = failure;
    for (auto& [key, mailbox] : mailboxes_) mailbox.close();
  }

  void throw_if_failed() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<Partition, Ranks>, Mailbox> mailboxes_;
  std::vector<c10::intrusive_ptr<ThreadGroup>> groups_;  // The registry does not own them.
  std::exception_ptr failure_;
};

}  // namespace

CollectiveCalls take_collective_calls() { return std::exchange(calls, {}); }

void record_collectives(void (*recorder)(std::function<void()>)) { current_recorder = recorder; }

void run_ranks_as_threads(int64_t ranks, const std::function<void(Cluster)>& run_rank) {
  const StopSignals signals;  // Each rank sets handlers, and they may restore them in any order.
  World world;
  const auto take_part = [&](int64_t rank) {
    const auto join = [&world, rank](const Partition& all) { return world.join(all, rank); };
    try {
      run_rank({ranks, rank, ranks, join});
    } catch (...) {
      world.fail(std::current_exception());
    }
  };
  std::vector<std::thread> others;
  for (int64_t rank = 1; rank < ranks; ++rank) others.emplace_back(take_part, rank);
  take_part(0);
  for (std::thread& thread : others) thread.join();
  world.throw_if_failed();
}

}  // namespace samestep
