#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "model/files/model_source.h"
#include "model/files/parameter_reader.h"
#include "model/lora_targets.h"

namespace samestep {

constexpr const char* kPeftStem = "adapter_model";

// Reads a LoRA adapter as PEFT saves it. Opening it checks every tensor's name and shape against
// the model, and reads no values.
class PeftAdapter {
 public:
  // In FP32, and shaped as an Adapter's two parameters.
  struct Factors {
    Tensor a;
    Tensor b;
  };

  PeftAdapter(const std::filesystem::path& folder, const Architecture& model);

  // In the order of the model's modules.
  const std::vector<AdapterShape>& shapes() const { return shapes_; }
  Factors read(const AdapterShape& shape) const;

 private:
  void check_tensor(const std::string& name, const std::vector<int64_t>& shape) const;
  void refuse_other_tensors() const;
  Tensor read_tensor(const std::string& name) const;

  std::filesystem::path folder_;
  TensorFiles files_;
  std::vector<AdapterShape> shapes_;
  std::map<std::string, std::string> prefixes_;  // By target, how its two tensors' names begin.
};

// Writes adapter_config.json and adapter_model.safetensors, as PEFT loads them over transformers 5.
// `masters` reads saved training state, and they stay in FP32. `base` is the model that they adapt.
void export_peft_adapter(const ParameterReader& masters, const ModelSource& base,
                         const std::filesystem::path& folder);

}  // namespace samestep
