#include "kernels/cuda/mamba.h"

#include <vector>

#include "oracle.h"

namespace samestep::oracle {
namespace {

constexpr double kScanTolerance = 2e-5;

struct Layer {
  Layer(const MambaShape& shape, bool biased, Dice& dice)
      : shape(shape),
        weights{weight_of(normal({shape.channels(), 1, shape.taps}, dice).mul(0.3)),
                weight_of(biased ? normal({shape.channels()}, dice).mul(0.3) : Tensor()),
                weight_of(normal({shape.heads}, dice)), weight_of(normal({shape.heads}, dice)),
                weight_of(normal({shape.heads}, dice))} {}

  Tensor step(const Tensor& projected, const RecurrentLayout& layout, const Tensor& store) const {
    std::vector<cuda::Trunk> trunks;
    for (const SequenceTree& tree : layout) {
      trunks.push_back({tree.row, tree.trunk_rows, tree.from_slot, tree.to_slot});
    }
    const Tensor scratch = poisoned({projected.size(0), shape.channels()});
    Tensor out = poisoned({projected.size(0), shape.inner()});
    cuda::mamba_step({shape, std::ssize(trunks), trunks.data(), bf16s(projected),
                      floats(weights.taps.values), floats(weights.conv_bias.values),
                      floats(weights.dt_bias.values), floats(weights.a_log.values),
                      floats(weights.skip.values), floats(store), floats(out), floats(scratch)},
                     nullptr);
    return out;
  }

  MambaShape shape;
  MambaWeights weights;
};

TEST(CudaMamba, MatchesThePortableOpWithEveryUseOfSlots) {
  Dice dice(1);
  // In place, two that fork from one slot, from nothing, to nowhere, and longer trunks.
  const RecurrentLayout layout{{0, 1, 3, 3},        {1, 1, 0, 5}, {2, 1, 0, 1}, {3, 1, kNoState, 2},
                               {4, 1, 4, kNoState}, {5, 2, 6, 6}, {7, 11, 7, 8}};
  for (const MambaShape& shape : std::vector<MambaShape>{{2, 16, 1, 128, 4},
                                                         {6, 7, 3, 5, 2},
                                                         {1, 3, 1, 256, 8},
                                                         {4, 2, 2, 130, 3},
                                                         {2, 5, 2, 16, 1}}) {
    SCOPED_TRACE(testing::Message() << "a state of " << shape.state);
    ASSERT_TRUE(cuda::supports(shape));
    const Layer layer(shape, shape.taps % 2 == 0, dice);
    const Tensor projected = normal({18, shape.width()}, dice).to(at::kBFloat16);
    projected[0][-1].fill_(100);  // A time step whose exponential overflows.
    const Tensor store = normal({10, shape.slot_values()}, dice);
    const Tensor expected_store = store.clone();
    const Tensor expected = ops().mamba(projected, shape, layer.weights, layout, expected_store);
    EXPECT_TRUE(close(layer.step(projected, layout, store), expected, kScanTolerance));
    EXPECT_TRUE(close(store, expected_store, kScanTolerance));
  }
  EXPECT_FALSE(cuda::supports(MambaShape{1, 1, 1, 257, 4}));
  EXPECT_FALSE(cuda::supports(MambaShape{1, 1, 1, 16, 9}));
}

TEST(CudaMamba, DecodingGivesTheBitsOfAWholeTrunk) {
  Dice dice(2);
  const Layer layer({2, 3, 1, 37, 4}, true, dice);
  const Tensor projected = normal({13, layer.shape.width()}, dice).to(at::kBFloat16);
  const Tensor together = layer.step(projected, {{0, 3}, {3, 10}}, {});
  const Tensor store = poisoned({2, layer.shape.slot_values()});
  for (int64_t row = 3; row < 13; ++row) {
    const RecurrentLayout layout{{0, 1, row == 3 ? kNoState : 1, 1}};
    EXPECT_TRUE(layer.step(projected.narrow(0, row, 1), layout, store)[0].equal(together[row]));
  }
}

TEST(CudaMamba, LeavesRowsOutsideItsTrunksAlone) {
  Dice dice(3);
  const Layer layer({1, 4, 1, 8, 4}, false, dice);
  const Tensor projected = normal({3, layer.shape.width()}, dice).to(at::kBFloat16);
  EXPECT_TRUE(layer.step(projected, {}, {}).isnan().all().item<bool>());
  const Tensor unwritten = layer.step(projected, {{1, 1}}, {}).isnan();
  EXPECT_EQ(unwritten.sum().item<int64_t>(), 8);
  EXPECT_FALSE(unwritten[1].any().item<bool>());
}

}  // namespace
}  // namespace samestep::oracle
