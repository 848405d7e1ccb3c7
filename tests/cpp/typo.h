#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "dice.h"

namespace samestep {

// Changes one of the first `among` bytes of some JSON, most often to one that JSON gives a meaning.
inline std::string with_typo(std::string text, int64_t among, Dice& dice) {
  constexpr std::string_view kLetters = "0129-.e,:[]{}\" \xff";
  const char letter = kLetters[dice.between(0, std::ssize(kLetters) - 1)];
  text[dice.between(0, among - 1)] = letter;
  return text;
}

}  // namespace samestep
