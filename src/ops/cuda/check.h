#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ops/cuda/backend.h"
#include "ops/self_check.h"

namespace samestep::cuda {

// Problem sizes that together reach every path, with the commonest sizes of head and state.
std::vector<CheckSizes> sizes_for_a_card();

// Every fast path, with its name.
std::vector<std::pair<Path, std::string>> checked_paths();

// Runs one path, with no other, against the portable ops on the CPU. Returns a line for each
// result that differs and each exception, or nothing. With `must_be_taken`, sizes that the path
// refuses are a fault too.
std::string check_path(const Platform& platform, Path path, const CheckSizes& sizes,
                       bool must_be_taken = false);

// A backend with the paths that pass. It warns of the others on stderr, and refuses a GPU that is
// too old.
std::shared_ptr<const Backend> make_checked_backend(
    const Platform& platform, const std::vector<CheckSizes>& sizes = sizes_for_a_card());

}  // namespace samestep::cuda
