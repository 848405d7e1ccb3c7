#include "train/schedule.h"

#include <gtest/gtest.h>

#include "core/error.h"

namespace samestep {
namespace {

TEST(Schedule, LinearEndsExactlyAndStays) {
  const Schedule schedule{{0, Shape::kLinear, 5e-7, 5e-6, 50}};
  EXPECT_EQ(value_at(schedule, 0), 5e-7);
  EXPECT_DOUBLE_EQ(value_at(schedule, 10), 1.4e-6);
  EXPECT_EQ(value_at(schedule, 50), 5e-6);
  EXPECT_EQ(value_at(schedule, 5000), 5e-6);
}

TEST(Schedule, CosineDoesNotRiseAgain) {
  const Schedule schedule{{0, Shape::kCosine, 5, 1, 12}};
  EXPECT_EQ(value_at(schedule, 0), 5);
  EXPECT_DOUBLE_EQ(value_at(schedule, 4), 4);
  EXPECT_DOUBLE_EQ(value_at(schedule, 6), 3);
  EXPECT_EQ(value_at(schedule, 12), 1);
  EXPECT_EQ(value_at(schedule, 18), 1);
}

TEST(Schedule, InverseSqrtHasAFloor) {
  const Schedule schedule{{0, Shape::kInverseSqrt, 6, 1, 10}};
  EXPECT_EQ(value_at(schedule, 0), 6);
  EXPECT_DOUBLE_EQ(value_at(schedule, 30), 3);
  EXPECT_EQ(value_at(schedule, 990), 1);
}

TEST(Schedule, ExponentialGoesOn) {
  const Schedule schedule{{0, Shape::kExponential, 8, 2, 10}};
  EXPECT_DOUBLE_EQ(value_at(schedule, 5), 4);
  EXPECT_DOUBLE_EQ(value_at(schedule, 20), 0.5);
  EXPECT_EQ(value_at({{0, Shape::kExponential, 0, 0, 10}}, 3), 0);
}

TEST(Schedule, EachPhaseCountsFromItsOwnStart) {
  const Schedule schedule{
      {0, Shape::kLinear, 0, 4, 4}, {4, Shape::kConstant, 7, 0, 0}, {10, Shape::kLinear, 6, 0, 3}};
  EXPECT_DOUBLE_EQ(value_at(schedule, 3), 3);
  EXPECT_EQ(value_at(schedule, 4), 7);
  EXPECT_EQ(value_at(schedule, 9), 7);
  EXPECT_DOUBLE_EQ(value_at(schedule, 11), 4);
}

TEST(Schedule, PhasesOfNoLengthAreOver) {
  EXPECT_EQ(value_at({{0, Shape::kLinear, 1, 2, 0}}, 0), 2);
  EXPECT_EQ(value_at({{0, Shape::kLinear, 1, 2, 0}, {0, Shape::kConstant, 3, 0, 0}}, 0), 3);
}

TEST(Schedule, AStepBeforeEveryPhaseIsRefused) {
  EXPECT_THROW(value_at({}, 0), InputError);
  EXPECT_THROW(value_at({{5, Shape::kConstant, 1, 0, 0}}, 4), InputError);
}

}  // namespace
}  // namespace samestep
