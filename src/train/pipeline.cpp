#include "train/pipeline.h"

#include "core/interval.h"
#include "ops/buffers.h"

namespace samestep {
namespace {

// What passes between a stage and its two neighbours.
struct StageMessages {
  Tensor earlier;
  Tensor later;
};

StageMessages exchange_with_neighbours(const RankGroup& stages, const StageMessages& leaving,
                                       int64_t from_earlier, int64_t from_later,
                                       const StageWork& work) {
  Counts sent(stages.size());
  Counts received(stages.size());
  const auto size_of = [](const Tensor& values) { return values.defined() ? values.size(0) : 0; };
  if (const int64_t earlier = stages.rank() - 1; earlier >= 0) {
    sent[earlier] = size_of(leaving.earlier);
    received[earlier] = from_earlier;
  }
  if (const int64_t later = stages.rank() + 1; later < stages.size()) {
    sent[later] = size_of(leaving.later);
    received[later] = from_later;
  }
  const int64_t back = stages.rank() > 0 ? sent[stages.rank() - 1] : 0;
  const Tensor out = recycled_on(work.device, {total(sent)});
  if (back > 0) out.narrow(0, 0, back).copy_(leaving.earlier);
  if (total(sent) > back) out.slice(0, back).copy_(leaving.later.detach());
  const Tensor in = stages.exchange(out, sent, received);
  const int64_t split = stages.rank() > 0 ? from_earlier : 0;
  return {in.narrow(0, 0, split), in.slice(0, split)};
}

}  // namespace

void run_pipeline(const RankGroup& stages, const StageWork& work) {
  const Interval batches{0, std::ssize(work.sizes)};
  const int64_t depth = (stages.size() - 1) * (work.backward ? 2 : 1);
  const auto size_of = [&](int64_t batch) {
    return batches.contains(batch) ? work.sizes[batch] : 0;
  };
  StageMessages arrived;
  for (int64_t tick = 0; tick < batches.size + depth; ++tick) {
    const int64_t ahead = tick - stages.rank();
    const int64_t behind = tick - depth + stages.rank();
    StageMessages leaving;
    if (batches.contains(ahead)) leaving.later = work.forward(ahead, arrived.earlier);
    if (work.backward && batches.contains(behind))
      leaving.earlier = work.backward(behind, arrived.later);
    if (stages.size() == 1) continue;
    arrived = exchange_with_neighbours(stages, leaving, size_of(ahead + 1),
                                       work.backward ? size_of(behind + 1) : 0, work);
  }
}

}  // namespace samestep
