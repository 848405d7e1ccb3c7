#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace samestep {

constexpr const char* kPeftConfig = "adapter_config.json";

// PEFT's adapter_config.json. A setting that makes it anything but plain LoRA is refused by name.
class PeftConfig {
 public:
  explicit PeftConfig(const std::filesystem::path& folder);

  int64_t rank_of(const std::string& target) const;
  // Its term is scaled by this over its rank, with rsLoRA too.
  double alpha_of(const std::string& target) const;
  // Whether target_parameters names it.
  bool lists_parameter(const std::string& target) const;

 private:
  // Shell patterns for a module's name, each with its value. The first match counts.
  using Exceptions = std::vector<std::pair<std::string, double>>;

  int64_t rank_;
  double alpha_;
  bool rank_stabilised_;
  Exceptions ranks_;
  Exceptions alphas_;
  std::vector<std::string> parameters_;
};

}  // namespace samestep
