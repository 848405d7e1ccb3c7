#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace samestep {

// XXH64 with seed 0, from its specification.
class Xxh64 {
 public:
  static constexpr size_t kStripe = 32;

  // Takes the whole stripes of `bytes`, and returns the rest.
  std::span<const std::byte> absorb(std::span<const std::byte> bytes) {
    while (bytes.size() >= kStripe) {
      for (uint64_t& lane : lanes_) lane = round(lane, take<uint64_t>(bytes));
      absorbed_ += kStripe;
    }
    return bytes;
  }

  uint64_t finish(std::span<const std::byte> rest) const {
    uint64_t hash = (absorbed_ > 0 ? merged_lanes() : kP5) + absorbed_ + rest.size();
    while (rest.size() >= 8)
      hash = std::rotl(hash ^ round(0, take<uint64_t>(rest)), 27) * kP1 + kP4;
    if (rest.size() >= 4) hash = std::rotl(hash ^ (take<uint32_t>(rest) * kP1), 23) * kP2 + kP3;
    while (!rest.empty()) hash = std::rotl(hash ^ (take<uint8_t>(rest) * kP5), 11) * kP1;
    hash = (hash ^ (hash >> 33)) * kP2;
    hash = (hash ^ (hash >> 29)) * kP3;
    return hash ^ (hash >> 32);
  }

 private:
  static constexpr uint64_t kP1 = 0x9E3779B185EBCA87;
  static constexpr uint64_t kP2 = 0xC2B2AE3D27D4EB4F;
  static constexpr uint64_t kP3 = 0x165667B19E3779F9;
  static constexpr uint64_t kP4 = 0x85EBCA77C2B2AE63;
  static constexpr uint64_t kP5 = 0x27D4EB2F165667C5;

  template <class Word>
  static uint64_t take(std::span<const std::byte>& bytes) {
    Word word = 0;
    std::memcpy(&word, bytes.data(), sizeof word);
    bytes = bytes.subspan(sizeof word);
    return word;
  }

  static uint64_t round(uint64_t lane, uint64_t word) {
    return std::rotl(lane + word * kP2, 31) * kP1;
  }

  uint64_t merged_lanes() const {
    uint64_t hash = std::rotl(lanes_[0], 1) + std::rotl(lanes_[1], 7) + std::rotl(lanes_[2], 12) +
                    std::rotl(lanes_[3], 18);
    for (const uint64_t lane : lanes_) hash = (hash ^ round(0, lane)) * kP1 + kP4;
    return hash;
  }

  std::array<uint64_t, 4> lanes_{kP1 + kP2, kP2, 0, 0 - kP1};
  uint64_t absorbed_ = 0;
};

inline uint64_t xxh64(std::span<const std::byte> bytes) {
  Xxh64 hash;
  const std::span<const std::byte> rest = hash.absorb(bytes);
  return hash.finish(rest);
}

}  // namespace samestep
