#pragma once

#include <cstdint>
#include <string>

namespace samestep {

// Predicts a run's memory, disk and traffic from its model's config.json, and says whether it will
// fit. `config` is what a Run takes, and `facts` holds job.h's Facts. README.md in this folder
// describes the answer. All three are JSON.
std::string plan(const std::string& config, int64_t ranks, int64_t ranks_on_host,
                 const std::string& facts);

}  // namespace samestep
