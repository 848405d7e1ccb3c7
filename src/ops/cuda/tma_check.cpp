#include "ops/cuda/tma_check.h"

#include "core/error.h"
#include "ops/check_inputs.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/products.h"

namespace samestep::cuda {
namespace {

class TmaTrial : CheckInputs {
 public:
  TmaTrial(const Backend& backend, const Platform& platform, const CheckSizes& sizes)
      : CheckInputs(backend, sizes, at::kBFloat16), platform_(platform) {}

  // In FP32, where no rounding hides a last bit.
  std::string run(std::optional<Activation> activation) {
    const int64_t outputs = round_up(sizes_.outputs, kRowMultiple);
    const int64_t projections = activation ? first_projections(*activation) : 1;
    const Linear layer = adapted_layer(matrix({projections * outputs, sizes_.inputs}), activation);
    const Tensor x = activations({rows_, sizes_.inputs});
    const auto project = [&](const Products& products) {
      return products.project({x}, layer, {}, platform_.empty({rows_, outputs}).zero_()).results;
    };
    Platform general = platform_;
    general.paths = general.paths.without(Path::kTmaProducts);
    const Tensor expected = project(Products(general, rows_));
    std::string faults;
    for (const TileShape& shape : kTmaShapes) {
      if (project(Products(platform_, rows_, shape)).equal(expected)) continue;
      faults += concat("\n  a product in tiles of ", shape.rows, " by ", shape.columns, " differs");
    }
    return faults;
  }

 private:
  const Platform& platform_;
};

}  // namespace

std::string compare_tma_shapes(const Platform& platform, const CheckSizes& sizes) {
  if (!sizes.every_tile || !platform.may_use_tma()) return "";
  const c10::NoGradGuard no_gradients;
  const CudaBackend backend(platform, platform.paths);
  TmaTrial trial(backend, platform, sizes);
  const std::string faults = trial.run({});
  return faults + trial.run(Activation::kGeGlu);
}

}  // namespace samestep::cuda
