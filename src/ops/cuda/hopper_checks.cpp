#include "ops/cuda/hopper_checks.h"

#include "core/error.h"
#include "ops/checks/check_inputs.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/products.h"

namespace samestep::cuda {
namespace {

// One layer and its inputs.
class Projection : CheckInputs {
 public:
  Projection(const Backend& backend, const CheckSizes& sizes, std::optional<Activation> activation)
      : CheckInputs(backend, sizes, at::kBFloat16),
        outputs_(round_up(sizes.outputs, kRowMultiple)),
        layer_(adapted_layer(matrix({(activation ? 2 : 1) * outputs_, sizes.inputs}), activation)),
        x_(activations({rows_, sizes.inputs})) {}

  Tensor without(Path path, Platform platform) const {
    platform.paths = platform.paths.without(path);
    return by(Products(platform, rows_));
  }
  Tensor in_tiles(TileShape shape, const Platform& platform) const {
    return by(Products(platform, rows_, shape));
  }

 private:
  Tensor by(const Products& products) const {
    const c10::NoGradGuard no_gradients;
    return products.project({x_}, layer_, {}, x_.new_zeros({rows_, outputs_}, at::kFloat)).results;
  }

  int64_t outputs_;
  Linear layer_;
  Tensor x_;
};

}  // namespace

std::string compare_tma_shapes(const Platform& platform, const CheckSizes& sizes) {
  if (!sizes.every_tile || !platform.has_on_hopper(Path::kTmaProducts)) return "";
  const CudaBackend backend(platform, platform.paths);
  std::string faults;
  for (const auto activation : {std::optional<Activation>(), {Activation::kGeGlu}}) {
    const Projection projection(backend, sizes, activation);
    const Tensor expected = projection.without(Path::kTmaProducts, platform);
    for (const TileShape& shape : kTmaShapes) {
      if (projection.in_tiles(shape, platform).equal(expected)) continue;
      faults += concat("\n  a product in tiles of ", shape.rows, " by ", shape.columns, " differs");
    }
  }
  return faults;
}

std::string compare_kinds_of_mma(const Platform& platform, const CheckSizes& sizes) {
  if (!platform.has_on_hopper(Path::kWarpgroupAttention)) return "";
  const CudaBackend backend(platform, platform.paths);
  const Projection projection(backend, sizes, {});
  const bool agree = projection.without(Path::kTmaProducts, platform)
                         .equal(projection.without(Path::kWarpgroups, platform));
  return agree ? "" : "\n  a warpgroup's order of addition differs";
}

}  // namespace samestep::cuda
