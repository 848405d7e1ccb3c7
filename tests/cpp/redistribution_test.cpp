#include "parallel/redistribution.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <gtest/gtest.h>

#include "core/error.h"
#include "parallel/checksum.h"

namespace samestep {
namespace {

const Box kWhole{{0, 6}, {0, 10}};

Tensor matrix() { return at::arange(60, at::kFloat).sin().view({6, 10}); }

Tensor part(const Tensor& values, const Box& box) {
  return values.narrow(0, box.rows.begin, box.rows.size)
      .narrow(1, box.columns.begin, box.columns.size);
}

Tensor stored(const Boxes& boxes) {
  std::vector<Tensor> parts;
  for (const Box& box : boxes) parts.push_back(part(matrix(), box).flatten());
  return at::cat(parts);
}

Tensor deliver(const Boxes& from, const Boxes& to) {
  const Redistribution redistribution({}, std::vector<Placement>{{from}},
                                      std::vector<Placement>{{to}});
  return redistribution.fetch(0, [&](size_t) { return std::pair(stored(from), at::kFloat); })
      .at(0)
      .second;
}

TEST(Checksum, PartsAddUpAndAnyValueOutOfPlaceShows) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    const uint32_t whole = checksum_of(matrix(), kWhole, type);
    uint32_t parts = 0;
    for (const Box& box : Boxes{{{0, 2}, {0, 10}}, {{2, 4}, {0, 3}}, {{2, 4}, {3, 7}}}) {
      parts += checksum_of(part(matrix(), box), box, type);
    }
    EXPECT_EQ(parts, whole);
    EXPECT_EQ(checksum_of(matrix().to(type).to(at::kFloat), kWhole, type), whole);
    for (const int64_t axis : {0, 1})
      EXPECT_NE(checksum_of(matrix().roll(1, axis), kWhole, type), whole);
    const Tensor changed = matrix();
    changed[4][7].mul_(1.01);
    EXPECT_NE(checksum_of(changed, kWhole, type), whole);
  }
}

TEST(Redistribution, RearrangesBoxesAndRefusesAShardThatNobodySent) {
  const Boxes columns{{{0, 6}, {4, 6}}, {{0, 6}, {0, 4}}};
  const Boxes rows{{{5, 1}, {0, 10}}, {{1, 3}, {2, 5}}};
  EXPECT_TRUE(deliver(columns, rows).equal(stored(rows)));
  EXPECT_THROW(deliver({columns[0]}, rows), FatalError);
}

}  // namespace
}  // namespace samestep
