#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/error.h"

namespace samestep {

// Typed access to a JSON object. Every refusal names the source and the key. Null counts as absent.
class JsonFields {
 public:
  JsonFields(const nlohmann::json& object, std::string source, std::string prefix = "")
      : object_(object), source_(std::move(source)), prefix_(std::move(prefix)) {
    if (!object.is_object()) throw InputError(source_, ": ", prefix_, "* must be a JSON object");
  }

  bool has(const std::string& key) const {
    return object_.contains(key) && !object_[key].is_null();
  }

  const nlohmann::json& raw(const std::string& key) const {
    if (!has(key)) refuse(key, "is missing");
    return object_[key];
  }

  JsonFields section(const std::string& key) const {
    return {raw(key), source_, prefix_ + key + "."};
  }

  template <class T>
  T get(const std::string& key) const {
    const nlohmann::json& value = raw(key);
    if (!holds<T>(value)) refuse(key, "has the wrong type: ", value.dump().substr(0, 80));
    return value.get<T>();
  }

  template <class T>
  T get_or(const std::string& key, const T& fallback) const {
    return has(key) ? get<T>(key) : fallback;
  }

  template <class T>
  void read(const std::string& key, T& into) const {
    into = get<T>(key);
  }

  template <class T>
  void read(const std::string& key, std::optional<T>& into) const {
    into = has(key) ? std::optional<T>(get<T>(key)) : std::nullopt;
  }

  template <class T>
  T choose(const std::string& key,
           std::initializer_list<std::pair<std::string_view, T>> choices) const {
    const auto name = get<std::string>(key);
    std::string names;
    for (const auto& [choice, value] : choices) {
      if (choice == name) return value;
      names += concat(names.empty() ? "" : ", ", choice);
    }
    refuse(key, "is \"", name, "\", which is not supported. Supported: ", names);
  }

  template <class... Parts>
  [[noreturn]] void refuse(const std::string& key, const Parts&... why) const {
    throw InputError(source_, ": ", prefix_, key, " ", why...);
  }

 private:
  template <class T>
  static bool holds(const nlohmann::json& value) {
    if constexpr (std::is_same_v<T, bool>) {
      return value.is_boolean();
    } else if constexpr (std::is_integral_v<T>) {
      if (value.is_number_unsigned()) return std::in_range<T>(value.get<uint64_t>());
      return value.is_number_integer() && std::in_range<T>(value.get<int64_t>());
    } else if constexpr (std::is_floating_point_v<T>) {
      return value.is_number();
    } else if constexpr (std::is_same_v<T, std::string>) {
      return value.is_string();
    } else {
      return value.is_array() && std::ranges::all_of(value, holds<typename T::value_type>);
    }
  }

  const nlohmann::json& object_;
  std::string source_;
  std::string prefix_;
};

}  // namespace samestep
