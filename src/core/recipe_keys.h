#pragma once

#include <string_view>
#include <tuple>
#include <utility>

// Lists the members of a config struct that are read from the recipe keys of the same names. A key
// is declared in python/samestep/_recipe/, and config/run_config.cpp gives each struct its section.
#define SAMESTEP_RECIPE_KEYS(...) \
  auto recipe_keys() { return std::pair(std::string_view(#__VA_ARGS__), std::tie(__VA_ARGS__)); }
