#include "core/memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>

namespace samestep {
namespace {

// On Linux, getrusage would count the peak of the process that started this one.
int64_t from_status(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stoll(line.substr(field.size())) * 1024;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;  // The peak, in bytes on macOS.
}

}  // namespace

int64_t usable_memory_bytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  // A line is id:controllers:path. Version 2 names no controllers. Any ancestor may set the limit.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version_1 = line.find(":memory:") != std::string::npos;
    if (!version_1 && !line.starts_with("0::")) continue;
    std::filesystem::path folder = version_1 ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup";
    for (const auto& part : std::filesystem::path("." + line.substr(line.find(":/") + 1))) {
      folder /= part;
      std::ifstream file(folder / (version_1 ? "memory.limit_in_bytes" : "memory.max"));
      if (int64_t limit = 0; file >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

int64_t resident_bytes() { return from_status("VmRSS:"); }

int64_t peak_resident_bytes() { return from_status("VmHWM:"); }

}  // namespace samestep
