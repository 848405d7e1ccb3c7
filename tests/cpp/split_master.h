#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "ops/backend.h"

namespace samestep {

// Runs AdamW on a split master and on a whole one, and expects the same bits throughout.
inline void expect_split_master_is_exact(const Backend& ops, at::IntArrayRef shape) {
  const at::Generator generator = at::detail::createCPUGenerator(shape.back());
  const auto random = [&] { return at::randn(shape, generator).view(-1); };
  Tensor start = random();
  // A third lie halfway between two BF16 values, and round up or down.
  start.view(at::kInt).slice(0, 0, start.numel(), 3).bitwise_and_(-65536).bitwise_or_(0x8000);
  start = ops.upload(start);

  Weight weight;
  const AdamWState split = AdamWState::on(ops.device(), start.numel(), &weight);
  const AdamWState whole = AdamWState::on(ops.device(), start.numel());
  split.split(ops, start.view(shape));
  whole.master.copy_(start);
  EXPECT_TRUE(split.whole_master(ops).equal(start));
  EXPECT_EQ(2 * split.master.nbytes(), whole.master.nbytes());
  for (int64_t count = 1; const double rate : {0.0, 1e-6, 0.1}) {  // The first keeps the ties.
    const AdamWStep step{rate, 0.9, 0.999, 1e-8, 0.1, 0.5, count++};
    const Tensor gradient = ops.upload(random());
    ops.adamw(step, whole, gradient.clone());
    ops.adamw(step, split, gradient);
    EXPECT_FALSE(gradient.any().item<bool>());
    EXPECT_TRUE(split.whole_master(ops).equal(whole.master)) << rate;
    EXPECT_TRUE(split.mean.equal(whole.mean));
    EXPECT_TRUE(split.unsigned_mean_square().equal(whole.mean_square));
    EXPECT_TRUE(ops.unpack(weight).view(-1).equal(whole.master.to(at::kBFloat16).to(at::kFloat)));
  }
}

}  // namespace samestep
