#pragma once

#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

// Serialisation between processes of the same build, not for storage. It handles trivially copyable
// types, vectors, strings, and any type with a `fields(value)` that ties its members.
namespace samestep {

template <class T>
void write_value(const T& value, std::string& bytes) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (requires { value.data(); }) {
    write_value(value.size(), bytes);
    if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
      bytes.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof value[0]);
    } else {
      for (const auto& item : value) write_value(item, bytes);
    }
  } else {
    std::apply([&](const auto&... field) { (write_value(field, bytes), ...); },
               fields(const_cast<T&>(value)));
  }
}

inline void read_bytes(std::string_view& bytes, void* into, size_t count) {
  if (count > bytes.size()) throw std::logic_error("A message between ranks is cut short.");
  if (count > 0) std::memcpy(into, bytes.data(), count);
  bytes.remove_prefix(count);
}

template <class T>
void read_value(std::string_view& bytes, T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    read_bytes(bytes, &value, sizeof value);
  } else if constexpr (requires { value.data(); }) {
    size_t size = 0;
    read_value(bytes, size);
    value.resize(size);
    if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
      read_bytes(bytes, value.data(), size * sizeof value[0]);
    } else {
      for (auto& item : value) read_value(bytes, item);
    }
  } else {
    std::apply([&](auto&... field) { (read_value(bytes, field), ...); }, fields(value));
  }
}

template <class... Values>
std::string to_wire(const Values&... values) {
  std::string bytes;
  (write_value(values, bytes), ...);
  return bytes;
}

// Takes the value off the front of `bytes`.
template <class T>
T from_wire(std::string_view& bytes) {
  T value{};
  read_value(bytes, value);
  return value;
}

}  // namespace samestep
