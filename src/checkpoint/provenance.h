#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace samestep {

// How a checkpoint's data and code compare with this run's, as the Python side sees it.
struct Review {
  // The recipe's identity that it holds, as this release would have recorded it.
  std::map<std::string, std::string> recipe;
  std::vector<std::string> changes;  // To the data, and to the code and files that it names.
  bool has_other_rows = false;       // Then its position in the data means nothing.
  // Empty if the prompts are the same. Otherwise each one's number now, or -1 if it is left out.
  std::vector<int64_t> renumbered;
  std::string notice;
};

// The part of a run's identity that only the edge can see. Both texts are JSON objects.
class Provenance {
 public:
  virtual ~Provenance() = default;
  // Fields for a checkpoint's training_info.json.
  virtual std::string record() = 0;
  // Takes that file's contents, in any format that this release reads.
  virtual Review review(const std::string& info) = 0;
};

}  // namespace samestep
