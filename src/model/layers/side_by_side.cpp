#include "model/layers/side_by_side.h"

#include "model/pass.h"

namespace samestep {
namespace {

class SideBySide final : public Layer {
 public:
  SideBySide(int64_t hidden, std::vector<Block> branches)
      : hidden_(hidden), branches_(std::move(branches)) {}

  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& /*cache*/) const override {
    // Sequence parallelism sends the input in this type, and must change no bit.
    const Tensor input = x.to(pass.ops().activation_type());
    const auto through = [&](const Tensor& values, std::optional<ParameterId> norm) {
      return norm ? pass.norm(values, *norm) : values;
    };
    Tensor sum = residual;
    for (const Block& branch : branches_) {
      const Tensor y = branch.layer->forward(pass, through(input, branch.norm), {}, {});
      const Tensor term = through(y, branch.output_norm).to(at::kFloat);
      sum = sum.defined() ? sum.add(term) : term;
    }
    return sum;
  }

  void check_layout(const LayoutCheck& check) const override {
    for (const Block& branch : branches_) branch.layer->check_layout(check);
  }

  Cost cost(const CostQuery& query) const override {
    const Cost norm = query.ops.rms_norm().times(query.rows * hidden_);
    Cost cost;
    for (const Block& branch : branches_) cost = cost.then(norm).then(branch.layer->cost(query));
    return cost;
  }

 private:
  int64_t hidden_;
  std::vector<Block> branches_;
};

}  // namespace

LayerPtr side_by_side(const Architecture& model, std::vector<Block> branches) {
  return std::make_shared<SideBySide>(model.hidden(), std::move(branches));
}

}  // namespace samestep
