#pragma once

#include <string>

namespace samestep {

// As its maker brands it, such as "AMD EPYC 9654 96-Core Processor".
std::string processor_name();

}  // namespace samestep
