#include "emulator/tma.h"

#include <cstring>
#include <map>

#include "emulator/block.h"
#include "emulator/emulator.h"

namespace samestep::emulator {
namespace {

constexpr size_t kChunkBytes = 16;

struct Box {
  std::byte* to;
  std::vector<Line> lines;
};

std::vector<Box>& boxes_of(const Barrier* barrier) {
  static std::map<const Barrier*, std::vector<Box>> in_flight;
  return in_flight[barrier];
}

void check_ready(const Barrier* barrier) {
  check_shared(barrier, sizeof(Barrier));
  if (barrier->parity > 1) fail("a barrier that was not initialised");
}

void end_phase_if_complete(Barrier& barrier) {
  if (barrier.missing > 0 || barrier.bytes != 0) return;
  barrier.missing = barrier.arrivals;
  barrier.parity ^= 1;
  wake_sleepers();
}

void land(const Box& box, Barrier& barrier) {
  for (size_t line = 0; line < box.lines.size(); ++line) {
    for (size_t chunk = 0; chunk < 8; ++chunk) {
      std::memcpy(box.to + line * sizeof(Line) + (chunk ^ line % 8) * kChunkBytes,
                  &box.lines[line][8 * chunk], kChunkBytes);
    }
  }
  barrier.bytes -= static_cast<int32_t>(box.lines.size() * sizeof(Line));
  end_phase_if_complete(barrier);
}

}  // namespace

void init_barrier(Barrier* barrier, int arrivals) {
  if (settings().architecture != 90) fail("only sm_90 has our barriers");
  check_shared(barrier, sizeof(Barrier));
  *barrier = {0, static_cast<uint8_t>(arrivals), static_cast<uint8_t>(arrivals), 0};
  boxes_of(barrier).clear();
}

void arrive(Barrier* barrier, int expected_bytes) {
  check_ready(barrier);
  if (barrier->missing == 0) fail("too many arrivals in one phase");
  barrier->bytes += expected_bytes;
  --barrier->missing;
  end_phase_if_complete(*barrier);
}

void wait_for_phase(Barrier* barrier, int parity) {
  check_ready(barrier);
  for (;; sleep_until_woken()) {
    for (const Box& box : boxes_of(barrier)) land(box, *barrier);
    boxes_of(barrier).clear();
    if (barrier->parity != parity) return;
  }
}

void start_box(void* to, std::vector<Line> lines, Barrier* barrier) {
  check_ready(barrier);
  auto* first = static_cast<std::byte*>(to);
  const size_t bytes = lines.size() * sizeof(Line);
  check_shared(first, kChunkBytes);
  check_shared(first + bytes - kChunkBytes, kChunkBytes);
  if ((first - static_cast<std::byte*>(dynamic_shared_memory())) % 1024 != 0)
    fail("a swizzled box off its 1024-byte boundary");
  std::memset(first, kPoison, bytes);
  boxes_of(barrier).push_back({first, std::move(lines)});
  wake_sleepers();
}

}  // namespace samestep::emulator
