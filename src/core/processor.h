#pragma once

#include <string>

namespace samestep {

// The CPU's brand name, such as "AMD EPYC 9654 96-Core Processor".
std::string processor_name();

}  // namespace samestep
