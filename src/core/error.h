#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace samestep {

// Joins whatever a stream can print. std::format needs a newer compiler than we ask for.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// The user's input was refused. The message names the file or key, and the remedy.
class InputError : public std::runtime_error {
 public:
  template <class... Parts>
  explicit InputError(const Parts&... parts) : std::runtime_error(samestep::concat(parts...)) {}
};

// A failure after the work has started, such as a full disk.
class RunError : public std::runtime_error {
 public:
  template <class... Parts>
  explicit RunError(const Parts&... parts) : std::runtime_error(samestep::concat(parts...)) {}
};

// A failure that may leave other ranks blocked in a collective, so no checkpoint can be saved.
class FatalError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Another rank has exited or cannot be reached.
class LostContact : public FatalError {
 public:
  using FatalError::FatalError;
};

// Runs `second` even if `first` throws an InputError or a RunError. For work that other ranks wait
// on.
template <class First, class Second>
void then_in_any_case(const First& first, const Second& second) {
  try {
    first();
  } catch (const InputError&) {
    second();
    throw;
  } catch (const RunError&) {
    second();
    throw;
  }
  second();
}

}  // namespace samestep
