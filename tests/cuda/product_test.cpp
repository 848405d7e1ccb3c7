#include "emulator/emulator.h"
#include "ops/checks/parity_check.h"
#include "ops/cuda/check.h"
#include "ops/cuda/products.h"
#include "ops/portable/weights.h"
#include "oracle.h"

namespace samestep::oracle {
namespace {

using cuda::EnabledPaths;
using cuda::Path;

Weight packed(const Backend& backend, const Tensor& master) {
  Weight weight;
  backend.pack(backend.upload(master), Precision::kBfloat16, weight);
  return weight;
}

// Sums in FP32 leave nothing of the tolerance for a missing or a repeated term.
TEST(CudaProduct, MatchesThePortableOpInFp32WithBiasAdaptersActivationAndResidual) {
  const c10::NoGradGuard no_gradients;
  const auto project = [](const Backend& backend, int64_t rows, int64_t inputs, int64_t outputs,
                          std::optional<Activation> activation) {
    Dice dice(1);
    // Small integers, which no rounding of the narrow values changes.
    const auto whole = [&](at::IntArrayRef shape) { return normal(shape, dice).mul(0.5).round(); };
    const Linear layer{
        packed(backend, normal({outputs, inputs}, dice).mul(0.1)),
        weight_of(backend.upload(normal({outputs}, dice))),
        {{packed(backend, whole({1, inputs})), packed(backend, normal({7, 1}, dice)), 2, 3},
         {packed(backend, whole({70, inputs})), packed(backend, normal({60, 70}, dice)), 0.125F,
          10},
         {packed(backend, whole({8, inputs})), packed(backend, normal({79, 8}, dice)), 0.5F, 71}},
        activation};
    const Tensor residual = activation ? Tensor() : backend.upload(normal({rows, outputs}, dice));
    return backend.project(backend.upload(whole({rows, inputs})), layer, residual, at::kFloat)
        .cpu();
  };
  for (const int architecture : {80, 90}) {
    const emulator::ScopedSettings settings({.architecture = architecture});
    for (const std::optional<Activation> activation :
         {std::optional<Activation>(), {Activation::kSwiGlu}, {Activation::kSquaredRelu}}) {
      // The TMA product takes the last two.
      for (const auto& [rows, inputs, outputs] :
           {std::tuple{1, 5, 150}, {33, 64, 150}, {130, 141, 150}, {1, 5, 176}, {130, 141, 176}}) {
        EXPECT_TRUE(close(project(*card(), rows, inputs, outputs, activation),
                          project(ops(), rows, inputs, outputs, activation), 1e-4))
            << rows << " rows on sm_" << architecture;
      }
    }
  }
}

// With 15 slabs and the adapters', even the longest ring comes round within one tile.
TEST(CudaProduct, TheTmaProductGivesTheGeneralOnesBitsInEveryTile) {
  const CheckSizes deep{
      .prompt_rows = 3, .continuation_rows = 0, .inputs = 950, .outputs = 24, .every_tile = true};
  EXPECT_EQ(cuda::check_path(cuda::emulated_platform(), Path::kTmaProducts, deep), "");
  const CheckSizes wide{
      .prompt_rows = 135, .continuation_rows = 0, .inputs = 70, .outputs = 264, .every_tile = true};
  EXPECT_EQ(cuda::check_path(cuda::emulated_platform(), Path::kTmaProducts, wide), "");
}

TEST(CudaProduct, TheTmaProductKeepsItsBitsInEveryOrderOfThreads) {
  const CheckSizes sizes{.prompt_rows = 140, .continuation_rows = 0, .inputs = 400, .outputs = 24};
  emulator::in_every_order(
      [&] { EXPECT_EQ(compare_batches(*card(), CheckedOp::kProjection, sizes), ""); });
}

TEST(CudaProduct, GivesARowTheSameBitsInAnyBatchOnEveryKindOfCard) {
  const CheckSizes sizes{.prompt_rows = 140, .continuation_rows = 0, .inputs = 136, .outputs = 75};
  for (const auto& [architecture, paths] : {std::pair{80, EnabledPaths::all()},
                                            {90, EnabledPaths::all()},
                                            {90, EnabledPaths::all().without(Path::kWarpgroups)}}) {
    const emulator::ScopedSettings settings({.architecture = architecture});
    const int64_t before = emulator::counters().warpgroup_mmas;
    EXPECT_EQ(compare_batches(*card(paths), CheckedOp::kProjection, sizes), "");
    EXPECT_EQ(emulator::counters().warpgroup_mmas > before,
              architecture == 90 && paths.has(Path::kWarpgroups));
  }
}

TEST(CudaProduct, QuantisesInputsWithThePortableBits) {
  Dice dice(2);
  // Magnitudes that reach E4M3's subnormals, in rows that end inside a block.
  const Tensor x = normal({5, 296}, dice).pow(5);
  for (const WeightFormat format : {WeightFormat::kBlockFp8, WeightFormat::kMxFp8}) {
    for (const Tensor& from : {x, x.to(at::kBFloat16)}) {
      const Quantised rounded = Quantised::empty(x.sizes(), format);
      cuda::quantise_rows(
          {format, 5, 296, from.data_ptr(), from.scalar_type() == at::kFloat,
           static_cast<uint8_t*>(rounded.codes.data_ptr()), rounded.scales.data_ptr()},
          nullptr);
      EXPECT_TRUE(
          rounded.widened().equal(portable::quantise(from.to(at::kFloat), format, 1).widened()));
    }
  }
}

TEST(CudaProduct, WeightsKeepTheirAddressesAcrossRefits) {
  Dice dice(3);
  const auto backend = card();
  for (const WeightFormat format : kWeightFormats) {
    for (const int64_t inputs : {5, 32}) {
      Weight weight;
      backend->pack_as(on_card(normal({3, inputs}, dice)), format, weight);
      const Weight first = weight;
      const Tensor master = normal({3, inputs}, dice);
      backend->pack_as(on_card(master), format, weight);
      EXPECT_TRUE(weight.values.is_same(first.values) && weight.scales.is_same(first.scales));
      Weight expected;
      ops().pack_as(master, format, expected);
      EXPECT_TRUE(backend->unpack(weight).cpu().equal(ops().unpack(expected)));
    }
  }
}

// How many rows the library was given, call by call.
std::vector<int64_t> library_calls;

// A library whose order of addition happens to be ours.
void multiply_as_we_do(const Tensor& a, const Tensor& b, Tensor total, double /*beta*/,
                       double /*alpha*/) {
  library_calls.push_back(a.size(0));
  cuda::Platform platform = cuda::emulated_platform();
  const Weight weight{b.t().sizes().vec(), WeightFormat::kBfloat16, b.t(), {}, {}};
  cuda::Products(platform, a.size(0)).project({a}, {weight}, {}, std::move(total));
}

void multiply_in_another_order(const Tensor& a, const Tensor& b, Tensor total, double beta,
                               double alpha) {
  library_calls.push_back(a.size(0));
  cuda::library_product(a, b, std::move(total), beta, alpha);
}

TEST(CudaProduct, TheLibraryTakesOnlySizesAtWhichItHasGivenOurBits) {
  const c10::NoGradGuard no_gradients;
  Dice dice(4);
  const Tensor x = on_card(normal({37, 128}, dice));
  const Tensor master = normal({16, 128}, dice);
  const auto ours = card(EnabledPaths::all().without(Path::kLibraryProducts));
  const auto calls_of = [&](auto library, const Tensor& values) {
    cuda::Platform platform = cuda::emulated_platform();
    platform.library_rows = 16;
    platform.kernels.library_product = library;
    const auto backend = cuda::make_backend(platform, EnabledPaths::all());
    const Weight weight = packed(*backend, values);
    library_calls.clear();
    for (const int64_t rows : {37, 33, 15, 16}) {
      const Tensor some = x.slice(0, 0, rows);
      EXPECT_TRUE(backend->linear(some, weight, nullptr, {})
                      .equal(ours->linear(some, weight, nullptr, {})));
    }
    return library_calls;
  };
  EXPECT_EQ(calls_of(multiply_as_we_do, master), (std::vector<int64_t>{32, 32, 32, 16, 16}));
  EXPECT_EQ(calls_of(multiply_in_another_order, master), (std::vector<int64_t>{32, 16}));
  EXPECT_EQ(calls_of(multiply_in_another_order, master.mul(0)), (std::vector<int64_t>{32, 16}));
}

}  // namespace
}  // namespace samestep::oracle
