#include "train/data_order.h"

#include <gtest/gtest.h>

#include <set>

namespace samestep {
namespace {

using Batches = std::vector<std::vector<int64_t>>;

Batches deal_all(DataOrder order, DataPosition position = {}) {
  Batches batches;
  while (order.batches_left(position) > 0) batches.push_back(order.next_batch(position));
  return batches;
}

TEST(DataOrder, DropsEachEpochsIncompleteBatch) {
  const DataOrder order(5, 2, 2, false, {});
  EXPECT_EQ(order.batches_left({}), 4);
  EXPECT_EQ(deal_all(order), (Batches{{0, 1}, {2, 3}, {0, 1}, {2, 3}}));
}

TEST(DataOrder, ShufflesEachEpochAfreshAndResumesFromAPosition) {
  const DataOrder order(40, 20, 2, true, RandomKey(1));
  const Batches all = deal_all(order);
  std::set<int64_t> first_epoch(all[0].begin(), all[0].end());
  first_epoch.insert(all[1].begin(), all[1].end());
  EXPECT_EQ(first_epoch.size(), 40);
  EXPECT_NE(all[0], all[2]);
  EXPECT_EQ(deal_all(order, {0, 20}), Batches(all.begin() + 1, all.end()));
  EXPECT_EQ(deal_all(order, {0, 40}), Batches(all.begin() + 2, all.end()));
  EXPECT_NE(deal_all(DataOrder(40, 20, 2, true, RandomKey(2))), all);
}

}  // namespace
}  // namespace samestep
