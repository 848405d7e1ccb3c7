#pragma once

#include <cmath>
#include <cstdint>

namespace samestep {

// Estimators of KL(p || q) from a token drawn from p, as functions of d = log q - log p.
enum class KlType : uint8_t { kK1, kK2, kK3 };

inline double kl_estimate(KlType type, double d) {
  if (type == KlType::kK1) return -d;
  return type == KlType::kK2 ? d * d / 2 : std::expm1(d) - d;
}

// The derivative of kl_estimate with respect to d.
inline double kl_slope(KlType type, double d) {
  if (type == KlType::kK1) return -1;
  return type == KlType::kK2 ? d : std::expm1(d);
}

}  // namespace samestep
