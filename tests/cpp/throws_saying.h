#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string_view>

namespace samestep {

// Succeeds if `action` throws an Error whose message holds every one of `parts`.
template <class Error, class Action>
testing::AssertionResult throws_saying(std::initializer_list<std::string_view> parts,
                                       const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) != std::string_view::npos) continue;
      return testing::AssertionFailure() << '"' << part << "\" is not in: " << error.what();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace samestep
