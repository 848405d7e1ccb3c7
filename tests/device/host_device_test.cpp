#include "host_device.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <thread>

#include "ops/autograd.h"
#include "ops/backend.h"
#include "ops/backends.h"
#include "parallel/checksum.h"
#include "parallel/redistribution.h"

namespace samestep {
namespace {

using host_device::counts;
using host_device::kDevice;

TEST(HostDevice, RefusesOperandsFromTwoDevices) {
  const Tensor host = at::randn({3, 3});
  const Tensor there = host.to(kDevice);
  EXPECT_THROW(there + host, c10::Error);
  EXPECT_THROW(host.matmul(there), c10::Error);
  EXPECT_THROW(at::cat({there, host}), c10::Error);
  EXPECT_THROW(there.index_select(0, at::arange(2)), c10::Error);
  EXPECT_TRUE((there * host[0][0]).cpu().equal(host * host[0][0]));
  EXPECT_TRUE(there.index(c10::List<std::optional<Tensor>>{at::arange(2)})
                  .cpu()
                  .equal(host.slice(0, 0, 2)));
}

TEST(HostDevice, CountsTheHostsWaits) {
  const auto waits_in = [](const auto& work) {
    const int64_t before = counts().synchronisations;
    work();
    return counts().synchronisations - before;
  };
  const auto ops = backend_on(kDevice.str(), Precision::kFloat32);
  const Tensor host = at::randn({5});
  const Tensor there = host.to(kDevice);
  EXPECT_EQ(waits_in([&] { ops->upload(host).exp().sum(); }), 0);
  EXPECT_EQ(waits_in([&] { host.to(kDevice); }), 1);
  EXPECT_EQ(waits_in([&] { there.cpu(); }), 1);
  EXPECT_EQ(waits_in([&] { there.sum().item<float>(); }), 1);
  EXPECT_EQ(waits_in([&] { there.nonzero(); }), 1);
  EXPECT_EQ(waits_in([&] { ops->total_of_squares(std::vector(9, there)); }), 1);
}

TEST(OnADevice, BackwardStaysOnTheCallersThread) {
  std::thread::id ran_on;
  const Tensor x = at::randn({2}).to(kDevice);
  const Tensor y = record(x.clone(), {}, [&](const Tensor&) {
    ran_on = std::this_thread::get_id();
    return std::vector<Tensor>{};
  });
  backpropagate(y, x);
  EXPECT_EQ(ran_on, std::this_thread::get_id());
}

TEST(OnADevice, ChecksumsOfAStackAreThoseOfItsBoxes) {
  const Tensor values = at::randn({3, 2, 6});
  Checksums sums(1);
  sums.add_stack(0, values.to(kDevice), {{5, 2}, {1, 6}}, 7, at::kFloat);
  uint32_t expected = 0;
  for (int64_t i = 0; i < 3; ++i)
    expected += checksum_of(values[i], {{5 + 7 * i, 2}, {1, 6}}, at::kFloat);
  EXPECT_EQ(static_cast<uint32_t>(std::move(sums).read()[0]), expected);
}

TEST(OnADevice, ARefitOfExpertsSplitByWidthLaunchesNoMoreForMoreExperts) {
  const auto launches_for = [](int64_t experts) {
    const Tensor whole = at::randn({experts, 5, 4});
    Boxes held;
    for (int64_t i = 0; i < experts; ++i) held.push_back({{5 * i + 2, 3}, {0, 4}});
    const std::vector<Placement> from{{Boxes{{{0, 5 * experts}, {0, 4}}}}};
    const std::vector<Placement> to{{held}};
    const Tensor there = whole.to(kDevice);
    const int64_t before = counts().launches;
    const auto arrived =
        Redistribution({}, from, to)
            .fetch(0, [&](size_t) { return std::pair(there, at::kFloat); }, kDevice);
    EXPECT_TRUE(arrived.at(0).second.cpu().equal(whole.narrow(1, 2, 3).flatten()));
    return counts().launches - before;
  };
  EXPECT_EQ(launches_for(2), launches_for(50));
}

TEST(OnADevice, ChecksumsAreTheCpus) {
  const Tensor values = at::randn({9, 20});
  const Box box{{70'000, 9}, {3'000, 13}};
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    Checksums sums(2);
    sums.add(1, values.to(kDevice).narrow(1, 2, 13), box, type);
    EXPECT_EQ(static_cast<uint32_t>(std::move(sums).read()[1]),
              checksum_of(values.narrow(1, 2, 13), box, type));
  }
}

}  // namespace
}  // namespace samestep
