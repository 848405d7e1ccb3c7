#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ops/checks/self_check.h"
#include "ops/cuda/backend.h"

namespace samestep::cuda {

// Problem sizes that together reach every path, with the commonest sizes of head and state.
std::vector<CheckSizes> sizes_for_a_card();

// Every fast path that is checked at start-up, with its name.
std::vector<std::pair<Path, std::string>> checked_paths();

// Runs one path, with `others` or else all those before it, against the portable ops on
// the CPU, and against itself in other batches. Returns a line for each result that differs and
// each exception, or nothing. With `must_be_taken`, sizes that the path refuses are a fault too.
std::string check_path(const Platform& platform, Path path, const CheckSizes& sizes,
                       bool must_be_taken = false, std::optional<EnabledPaths> others = {});

// A backend with the paths that pass. It warns of the others on stderr, and refuses a GPU that is
// too old.
std::shared_ptr<const Backend> make_checked_backend(
    const Platform& platform, const std::vector<CheckSizes>& sizes = sizes_for_a_card());

// What a check returns, or else the first line of what it throws.
std::string faults_of(const std::function<std::string()>& check);
// Names a path that has failed, and says whether the platform's other paths keep the run exact.
void warn_of_failure(const Platform& platform, Path path, const std::string& faults);

}  // namespace samestep::cuda
