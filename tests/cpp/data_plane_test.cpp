#include "workers/data_plane.h"

#include <gtest/gtest.h>

#include "core/error.h"
#include "core/wire.h"
#include "dice.h"
#include "map_store.h"
#include "throws_saying.h"

namespace samestep {
namespace {

Group long_group() {
  Dice dice(1);
  Group group{3, dice.tokens(1000, 99), std::vector<Sample>(2), RouteRecord(4000, 5), 7};
  for (int64_t index = 0; Sample& sample : group.samples) {
    sample.tokens = dice.tokens(1000, 99);
    sample.turns = {{0, 1000}};
    sample.sampler_logprobs.assign(1000, static_cast<float>(dice.uniform(-3, 0)));
    sample.routes.assign(3996, static_cast<int16_t>(dice.between(0, 9)));
    sample.index = index++;
  }
  return group;
}

// With the second sample in a micro-batch before the first.
PassCommand split_order(const Group& group) {
  PassCommand order{PassKind::kGradient, {{group}, {group}}, {}, {}};
  order.batches[0][0].samples = {group.samples[1]};
  order.batches[1][0].samples = {group.samples[0]};
  return order;
}

TEST(DataPlane, AnOrderTravelsAsKeysAndIsWholeAgainOnceFetched) {
  MapStore store;
  DataPlane plane(store);
  Group expected = long_group();
  Group held = expected;
  held.samples[0].tokens[0] += 1;
  plane.deposit(held);  // The next replaces it.
  held = expected;
  plane.deposit(held);
  EXPECT_TRUE(held.prompt_routes.empty() && held.samples[1].routes.empty());
  for (const bool has_advantages : {false, true, true}) {
    for (Group* group : {&held, &expected})
      group->samples[1].advantages.assign(has_advantages ? 1000 : 0, 0.5);
    PassCommand order = split_order(held);
    plane.replace_columns({&order, 1});
    EXPECT_LT(to_wire(order).size(), 1000);
    fetch_columns(store, order);
    const PassCommand whole = split_order(expected);
    for (size_t i = 0; i < 2; ++i) {
      const Group &got = order.batches[i][0], &wanted = whole.batches[i][0];
      EXPECT_EQ(std::tie(got.prompt, got.prompt_routes),
                std::tie(wanted.prompt, wanted.prompt_routes));
      const auto columns = [](const Sample& s) {
        return std::tie(s.tokens, s.routes, s.sampler_logprobs, s.old_logprobs, s.advantages);
      };
      EXPECT_EQ(columns(got.samples[0]), columns(wanted.samples[0]));
    }
  }
  plane.forget(Counts{7});
  EXPECT_TRUE(store.blobs.empty());
}

TEST(DataPlane, AValueThatIsLostOrChangedIsNeverTrainedOn) {
  MapStore store;
  DataPlane plane(store);
  Group group = long_group();
  plane.deposit(group);
  PassCommand order = split_order(group);
  plane.replace_columns({&order, 1});
  const auto fetch = [&] { fetch_columns(store, order); };
  store.blobs.at("7/1/tokens")[100] ^= 1;
  EXPECT_TRUE(throws_saying<RunError>({"other bytes", "7/1/tokens"}, fetch));
  store.blobs.erase("7/1/tokens");
  EXPECT_TRUE(throws_saying<RunError>({"lost 7/1/tokens"}, fetch));
}

}  // namespace
}  // namespace samestep
