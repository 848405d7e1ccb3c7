#pragma once

#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "core/error.h"

namespace samestep::fuzz {

inline void require(bool holds, const std::string& claim) {
  if (holds) return;
  std::cerr << "Not so: " << claim << '\n';
  std::abort();
}

// Python decodes what we say as UTF-8. Dumping throws for any other bytes.
inline void require_text(const std::string& said) { (void)nlohmann::json(said).dump(); }

// Any exception but an InputError ends the process, which the fuzzer reports.
template <class Parse>
void returns_or_refuses(const std::string& source, const Parse& parse) {
  try {
    parse();
  } catch (const InputError& error) {
    const std::string message = error.what();
    require_text(message);
    require(message.find(source) != std::string::npos, "a refusal names its source: " + message);
    require(message.size() < 1500, "a refusal is short: " + message);
  }
}

}  // namespace samestep::fuzz
