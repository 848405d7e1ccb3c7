#include "core/processor.h"

#include <sys/utsname.h>

#include <array>
#include <fstream>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace samestep {
namespace {

// Empty if there is no such line, or no such file.
std::string cpuinfo_field(const std::string& key) {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    const size_t begin = line.find_first_not_of(" \t:", key.size());
    if (begin != std::string::npos)
      return line.substr(begin, line.find_last_not_of(" \t") + 1 - begin);
  }
  return "";
}

}  // namespace

std::string processor_name() {
#ifdef __APPLE__
  std::array<char, 256> brand{};
  size_t size = brand.size() - 1;
  if (sysctlbyname("machdep.cpu.brand_string", brand.data(), &size, nullptr, 0) == 0)
    return brand.data();
#endif
  if (std::string name = cpuinfo_field("model name"); !name.empty()) return name;
  // Linux gives Arm cores no name, only their design's number.
  utsname system{};
  uname(&system);
  const std::string part = cpuinfo_field("CPU part");
  return system.machine + (part.empty() ? "" : " " + part);
}

}  // namespace samestep
