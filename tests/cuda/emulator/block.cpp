#include "emulator/block.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "core/error.h"
#include "emulator/emulator.h"
#include "emulator/fiber.h"

namespace samestep::emulator {
namespace {

constexpr size_t kMostStaticBytes = 48 << 10;

struct Copy {
  void* to;
  std::array<std::byte, 16> bytes;
  size_t count;
  int64_t group;
};

struct Thread {
  Dim3 index;
  uint32_t mask = 0;  // These three describe the warp operation that it waits in.
  WarpOperation operation = nullptr;
  void* operands = nullptr;
  std::vector<Copy> copies;
  int64_t groups = 0;
  bool has_unpublished_copies = false;
  bool has_waited = false;
};

// Sets of lanes.
struct Warp {
  uint32_t alive = 0;
  uint32_t ready = 0;
  uint32_t meeting = 0;
  uint32_t sleeping = 0;
};

// An allocation of its own, so that AddressSanitizer guards both of its ends.
struct SharedMemory {
  SharedMemory(const void* key, size_t bytes) : key(key), bytes(bytes) {
    void* memory = nullptr;
    if (posix_memalign(&memory, 128, bytes) != 0) throw std::bad_alloc();
    data.reset(memory);
    poison();
  }
  void poison() const { std::memset(data.get(), kPoison, bytes); }

  const void* key;
  size_t bytes;
  std::unique_ptr<void, void (*)(void*)> data{nullptr, std::free};
};

struct BlockBarrier {
  int line = 0;
  size_t arrived = 0;
  int votes = 0;
  bool has_unpublished_copies = false;
};

struct Launch {
  const std::function<void()>& body;
  std::vector<Thread> threads = {};
  std::vector<Warp> warps = {};
  std::vector<SharedMemory> shared = {};  // The dynamic one is first.
  std::vector<int> lane_order = {};
  size_t turn = 0;  // In lane_order.
  int running = 0;
  BlockBarrier barrier = {};
  BlockBarrier last_barrier = {};
  std::string fault = {};
};

Settings current_settings;
std::optional<std::vector<LaunchShape>> launch_log;
thread_local Recorder current_recorder = nullptr;
Launch* launch = nullptr;
Fiber scheduler;
// They outlive launches, as making one costs system calls.
std::vector<std::unique_ptr<Fiber>> fibers;

Thread& running_thread() { return launch->threads[launch->running]; }
Warp& running_warp() { return launch->warps[launch->running / kLanes]; }

Fiber& choose_ready_lane(int warp) {
  int lane = 0;
  do {
    lane = launch->lane_order[launch->turn++ % kLanes];
  } while ((launch->warps[warp].ready >> lane & 1) == 0);
  launch->running = warp * kLanes + lane;
  coordinates.thread = running_thread().index;
  coordinates.lane = lane;
  return *fibers[launch->running];
}

// Lets the warp's other lanes run, or when none can, another warp.
void pause() {
  Fiber& self = *fibers[launch->running];
  if (running_warp().ready == 0) return self.switch_to(scheduler);
  if (Fiber& next = choose_ready_lane(launch->running / kLanes); &next != &self) {
    self.switch_to(next);
  }
}

void finish_meeting_if_complete(uint32_t mask) {
  Warp& warp = running_warp();
  const uint32_t lanes = mask & warp.alive;
  if ((lanes & ~warp.meeting) != 0) return;
  const Thread* threads = &running_thread() - coordinates.lane;
  const WarpOperation operation = threads[std::countr_zero(lanes)].operation;
  LaneOperands operands{};
  for (int lane = 0; lane < kLanes; ++lane) {
    if ((lanes >> lane & 1) == 0) continue;
    if (threads[lane].mask != mask) return;  // It has another meeting to finish first.
    if (threads[lane].operation != operation) fail("lanes meet in different warp operations");
    operands[lane] = threads[lane].operands;
  }
  operation(operands);
  warp.meeting &= ~lanes;
  warp.ready |= lanes;
  launch->turn = 0;
}

void exit_thread() {
  Warp& warp = running_warp();
  warp.alive &= ~(1U << coordinates.lane);
  warp.ready &= warp.alive;
  const Thread* threads = &running_thread() - coordinates.lane;
  for (int lane = 0; lane < kLanes && warp.meeting != 0; ++lane) {
    if ((warp.meeting >> lane & 1) != 0) finish_meeting_if_complete(threads[lane].mask);
  }
  pause();
}

[[noreturn]] void run_threads() {
  for (;;) {
    launch->body();
    exit_thread();
  }
}

std::vector<int> in_order(size_t count, std::minstd_rand& random) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (settings().order == Order::kDescending) std::ranges::reverse(order);
  if (settings().order == Order::kShuffled) std::ranges::shuffle(order, random);
  return order;
}

Dim3 unflatten(int64_t index, Dim3 size) {
  return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

[[noreturn]] void abandon(const std::string& reason) {
  fibers.clear();
  const Dim3 block = coordinates.block;
  throw Fault(concat("In block (", block.x, ", ", block.y, ", ", block.z, "): ", reason));
}

void reset_block() {
  for (const SharedMemory& memory : launch->shared) memory.poison();
  for (size_t i = 0; i < launch->threads.size(); ++i) {
    launch->threads[i].copies.clear();
    launch->warps[i / kLanes].alive |= 1U << i % kLanes;
  }
}

// Runs each warp as far as it can go, and again if another has woken it.
void run_to_barrier(const std::vector<int>& order) {
  std::vector<Warp>& warps = launch->warps;
  for (Warp& warp : warps) warp.ready = warp.alive;
  while (std::ranges::any_of(warps, &Warp::ready)) {
    for (const int index : order) {
      if (warps[index].ready == 0) continue;
      launch->turn = 0;
      scheduler.switch_to(choose_ready_lane(index));
      if (!launch->fault.empty()) abandon(launch->fault);
    }
  }
  if (std::ranges::any_of(warps, &Warp::sleeping)) abandon("a barrier's phase never ends");
  if (std::ranges::any_of(warps, &Warp::meeting))
    abandon("a warp operation waits for lanes that never come");
}

void run_block(std::minstd_rand& random) {
  reset_block();
  do {
    launch->last_barrier = std::exchange(launch->barrier, {});
    launch->lane_order = in_order(kLanes, random);
    run_to_barrier(in_order(launch->warps.size(), random));
  } while (launch->barrier.arrived == launch->threads.size());
  if (launch->barrier.arrived != 0) {
    abandon(
        concat("threads exited while others wait at the barrier of line ", launch->barrier.line));
  }
}

int64_t volume(Dim3 size) { return int64_t{size.x} * size.y * size.z; }

void check_limits(Dim3 grid, Dim3 block, size_t shared_bytes) {
  if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) throw Fault("The grid is too large");
  if (volume(block) < 1 || volume(block) > 1024 || block.z > 64) {
    throw Fault("The block's size is out of range");
  }
  if (shared_bytes > static_cast<size_t>(settings().shared_bytes)) {
    throw Fault("The launch asks for too much shared memory");
  }
}

}  // namespace

const Settings& settings() { return current_settings; }

ScopedSettings::ScopedSettings(const Settings& settings) : before_(current_settings) {
  current_settings = settings;
}

ScopedSettings::~ScopedSettings() { current_settings = before_; }

Counters& counters() {
  static Counters totals;
  return totals;
}

std::vector<LaunchShape> launches_of(const std::function<void()>& work) {
  const std::vector<LaunchShape>& log = launch_log.emplace();
  work();
  std::vector<LaunchShape> launches = log;
  launch_log.reset();
  return launches;
}

void set_recorder(Recorder recorder) { current_recorder = recorder; }

void run_grid(Dim3 grid, Dim3 block, size_t shared_bytes, const std::function<void()>& thread) {
  if (current_recorder != nullptr)
    return current_recorder([=] { run_grid(grid, block, shared_bytes, thread); });
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  check_limits(grid, block, shared_bytes);
  ++counters().launches;
  if (launch_log) {
    launch_log->push_back(
        {grid.x, grid.y, grid.z, block.x, block.y, block.z, static_cast<int64_t>(shared_bytes)});
  }
  Launch state{thread};
  launch = &state;
  state.threads.resize(volume(block));
  state.warps.resize((volume(block) + kLanes - 1) / kLanes);
  state.shared.emplace_back(nullptr, shared_bytes);
  for (int64_t i = 0; i < volume(block); ++i) state.threads[i].index = unflatten(i, block);
  while (fibers.size() < state.threads.size()) {
    fibers.push_back(std::make_unique<Fiber>(run_threads));
  }
  coordinates.grid_size = grid;
  coordinates.block_size = block;
  std::minstd_rand random(volume(grid));
  for (const int index : in_order(volume(grid), random)) {
    coordinates.block = unflatten(index, grid);
    run_block(random);
  }
}

void fail(const char* reason) {
  launch->fault = concat("thread ", launch->running, ": ", reason);
  fibers[launch->running]->switch_to(scheduler);
  std::abort();
}

int meet_block(int line, bool vote) {
  BlockBarrier& barrier = launch->barrier;
  if (barrier.arrived++ > 0 && barrier.line != line) fail("threads wait at different barriers");
  barrier.line = line;
  barrier.votes += vote ? 1 : 0;
  barrier.has_unpublished_copies |= running_thread().has_unpublished_copies;
  running_warp().ready &= ~(1U << coordinates.lane);
  pause();
  return launch->last_barrier.votes;
}

void sleep_until_woken() {
  running_warp().sleeping |= 1U << coordinates.lane;
  running_warp().ready &= ~running_warp().sleeping;
  pause();
}

void wake_sleepers() {
  for (Warp& warp : launch->warps) warp.ready |= std::exchange(warp.sleeping, 0);
}

void note_wait() { running_thread().has_waited = true; }

bool take_wait() { return std::exchange(running_thread().has_waited, false); }

void meet_warp(uint32_t mask, WarpOperation operation, void* operands) {
  const uint32_t self = 1U << coordinates.lane;
  if ((mask & self) == 0) fail("a lane is missing from its own mask");
  Thread& thread = running_thread();
  thread.mask = mask;
  thread.operation = operation;
  thread.operands = operands;
  running_warp().meeting |= self;
  running_warp().ready &= ~self;
  finish_meeting_if_complete(mask);
  pause();
}

void* dynamic_shared_memory() { return launch->shared.front().data.get(); }

void* static_shared_memory(const void* key, size_t bytes) {
  size_t total = bytes;
  for (const SharedMemory& memory : launch->shared) {
    if (memory.key == key) return memory.data.get();
    total += memory.bytes;
  }
  if (total - launch->shared.front().bytes > kMostStaticBytes ||
      total > static_cast<size_t>(settings().shared_bytes)) {
    fail("too much static shared memory");
  }
  return launch->shared.emplace_back(key, bytes).data.get();
}

void check_shared(const void* address, size_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(address);
  if (first % bytes != 0) fail("a misaligned address in shared memory");
  for (const SharedMemory& memory : launch->shared) {
    const auto begin = reinterpret_cast<uintptr_t>(memory.data.get());
    if (first >= begin && first + bytes <= begin + memory.bytes) return;
  }
  fail("an address outside shared memory");
}

void start_copy(void* to, const void* bytes, size_t count) {
  check_shared(to, count);
  std::memset(to, kPoison, count);
  Thread& thread = running_thread();
  thread.copies.push_back({to, {}, count, thread.groups});
  std::memcpy(thread.copies.back().bytes.data(), bytes, count);
}

void commit_copies() { ++running_thread().groups; }

void wait_for_copies(int pending_groups) {
  Thread& thread = running_thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.groups - pending_groups; ++copy) {
    std::memcpy(copy->to, copy->bytes.data(), copy->count);
    thread.has_unpublished_copies = true;
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void publish_copies() { running_thread().has_unpublished_copies = false; }

bool has_unpublished_copies() { return launch->last_barrier.has_unpublished_copies; }

}  // namespace samestep::emulator
