#pragma once

#include <optional>
#include <utility>

#include "model/files/model_source.h"
#include "model/files/parameter_reader.h"
#include "model/files/peft_adapter.h"

namespace samestep {

// The values of a model's parameters, from whichever of its files hold them. If the architecture
// has no adapters, a named adapter is merged into the weights as they are read.
class ModelWeights {
 public:
  ModelWeights(const Architecture& model, const ModelSource& source);

  // Fills a contiguous FP32 tensor with these boxes.
  void read(ParameterId id, const Boxes& boxes, const Tensor& into);
  // Without any adapter.
  const ParameterReader& unadapted() const { return reader_; }

 private:
  const PeftAdapter::Factors& factors_of(const AdapterShape& shape);
  const Tensor& whole_factor(ParameterId id);
  void merge(const AdapterShape& shape, const Box& box, const Tensor& into);

  const ParameterTable& table_;
  ParameterReader reader_;
  std::optional<PeftAdapter> adapter_;
  // The last that were read. An export asks for a layer's experts one at a time.
  std::pair<const AdapterShape*, PeftAdapter::Factors> latest_{};
};

}  // namespace samestep
