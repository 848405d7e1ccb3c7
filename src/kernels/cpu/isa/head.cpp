#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/cpu/isa/simd.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/threads.h"

namespace samestep::cpu::SAMESTEP_ISA {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Sums are FP32 within a block and FP64 across blocks, which keeps a large vocabulary accurate.
constexpr int64_t kBlock = 512;

// Maps the bits of floats to integers in the same order, and back.
int32_t reorder(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// The largest float in [low, high] that is `enough`, given that `low` is. Filters search for their
// threshold rather than sort: it needs no order among ties, and every probe is vectorised.
template <class Enough>
float highest_threshold(float low, float high, const Enough& enough) {
  const auto value = [](int64_t rank) {
    return std::bit_cast<float>(reorder(static_cast<int32_t>(rank)));
  };
  int64_t known = reorder(std::bit_cast<int32_t>(low));
  int64_t limit = reorder(std::bit_cast<int32_t>(high));
  while (known < limit) {
    const int64_t middle = known + (limit - known + 1) / 2;
    if (enough(value(middle))) {
      known = middle;
    } else {
      limit = middle - 1;
    }
  }
  return value(known);
}

// The policy at one position. The sampler and the trainer both get their numbers from here.
class Distribution {
 public:
  Distribution(const float* logits, int64_t vocab, const SamplingFilter& filter)
      : logits_(logits),
        vocab_(vocab),
        weights_(thread_scratch(vocab)),
        scale_(filter.inverse_temperature()),
        peak_(largest(logits, vocab)) {
    for_each_vector(vocab, [&](int64_t at, int64_t n) {
      store(exp((load(logits + at, n) - Vec(peak_)) * Vec(scale_)), weights_ + at, n);
    });
    total_ = kept_ = mass_from(-kInfinity);
    if (filter.greedy()) return;
    if (filter.top_k > 0 && filter.top_k < vocab) {
      narrow([&](float threshold) { return count_from(threshold) >= filter.top_k; });
    }
    if (filter.top_p < 1) {
      const double wanted = filter.top_p * kept_;
      narrow([&](float threshold) { return mass_from(threshold) >= wanted; });
    }
  }

  float logprob(int64_t id) const { return keeps(id) ? log_share(id, kept_) : -kInfinity; }
  float unfiltered_logprob(int64_t id) const { return log_share(id, total_); }

  int64_t likeliest() const {
    int64_t id = 0;
    while (id + 1 < vocab_ && logits_[id] != peak_) ++id;
    return id;
  }

  int64_t draw(double uniform) const {
    double remaining = uniform * kept_;
    int64_t chosen = 0;
    for (int64_t begin = 0; begin < vocab_; begin += kBlock) {
      const double mass = block_mass(begin, threshold_);
      if (mass > 0) chosen = begin;
      if (remaining < mass) return draw_in_block(begin, remaining);
      remaining -= mass;
    }
    return draw_in_block(chosen, kInfinity);  // Rounding ran past the end.
  }

  void write_gradient(int64_t target, float d_logprob, float d_unfiltered, float* to) const {
    if (!keeps(target)) d_logprob = 0;
    const Vec of_all(static_cast<float>(-d_unfiltered * scale_ / total_));
    const Vec of_kept(static_cast<float>(-d_logprob * scale_ / kept_));
    for_each_vector(vocab_, [&](int64_t at, int64_t n) {
      const Vec kept = load(logits_ + at, n) >= Vec(threshold_);
      store(load(weights_ + at, n) * (of_all + (of_kept & kept)), to + at, n);
    });
    to[target] += (d_logprob + d_unfiltered) * scale_;
  }

 private:
  bool keeps(int64_t id) const { return !(logits_[id] < threshold_); }  // Lets a NaN show.

  float log_share(int64_t id, double mass) const {
    return static_cast<float>((logits_[id] - peak_) * scale_ - std::log(mass));
  }

  template <class Enough>
  void narrow(const Enough& enough) {
    threshold_ = highest_threshold(threshold_, peak_, enough);
    kept_ = mass_from(threshold_);
  }

  float block_mass(int64_t begin, float threshold) const {
    return sum_over(std::min(kBlock, vocab_ - begin), [&](int64_t at, int64_t n) {
      const Vec dropped = load(logits_ + begin + at, n) < Vec(threshold);
      return Vec::blendv(load(weights_ + begin + at, n), Vec(0), dropped);
    });
  }

  double mass_from(float threshold) const {
    double mass = 0;
    for (int64_t begin = 0; begin < vocab_; begin += kBlock) mass += block_mass(begin, threshold);
    return mass;
  }

  int64_t count_from(float threshold) const {
    return static_cast<int64_t>(sum_over(vocab_, [&](int64_t at, int64_t n) {
      return keep_first(n, load(logits_ + at, n).ge(Vec(threshold)), 0);
    }));
  }

  int64_t draw_in_block(int64_t begin, double remaining) const {
    int64_t chosen = begin;
    for (int64_t id = begin; id < std::min(begin + kBlock, vocab_) && remaining >= 0; ++id) {
      if (!keeps(id) || weights_[id] == 0) continue;
      chosen = id;
      remaining -= weights_[id];
    }
    return chosen;
  }

  const float* logits_;
  int64_t vocab_;
  float* weights_;
  float scale_;
  float peak_;
  float threshold_ = -kInfinity;
  double total_ = 0;
  double kept_ = 0;
};

void score(const Logits& logits, const SamplingFilter& filter, const int64_t* targets,
           float* logprobs) {
  for_each_row(logits.rows, logits.vocab, [&](int64_t row) {
    const Distribution policy(logits.data + row * logits.vocab, logits.vocab, filter);
    logprobs[2 * row] = policy.logprob(targets[row]);
    logprobs[2 * row + 1] = policy.unfiltered_logprob(targets[row]);
  });
}

void score_backward(const Logits& logits, const SamplingFilter& filter, const int64_t* targets,
                    const float* d_logprobs) {
  for_each_row(logits.rows, logits.vocab, [&](int64_t row) {
    float* values = logits.data + row * logits.vocab;
    Distribution(values, logits.vocab, filter)
        .write_gradient(targets[row], d_logprobs[2 * row], d_logprobs[2 * row + 1], values);
  });
}

void sample(const Logits& logits, std::span<const Draw> draws, DrawnToken* out) {
  for_each_row(std::ssize(draws), logits.vocab, [&](int64_t i) {
    const Draw& draw = draws[i];
    const Distribution policy(logits.data + draw.row * logits.vocab, logits.vocab, draw.filter);
    const int64_t token = draw.filter.greedy() ? policy.likeliest() : policy.draw(draw.uniform);
    out[i] = {token, policy.logprob(token)};
  });
}

void soft_cap(const Logits& logits, float cap, const float* dy, float* out) {
  for_each_row(logits.rows, logits.vocab, [&](int64_t row) {
    for_each_vector(logits.vocab, [&](int64_t column, int64_t n) {
      const int64_t at = row * logits.vocab + column;
      const Vec tanh = Vec(1) - Vec(2) / (exp(load(logits.data + at, n) * Vec(2 / cap)) + Vec(1));
      store(dy == nullptr ? tanh * Vec(cap) : load(dy + at, n) * (Vec(1) - tanh * tanh), out + at,
            n);
    });
  });
}

}  // namespace

extern const HeadKernels kHead{soft_cap, score, score_backward, sample};

}  // namespace samestep::cpu::SAMESTEP_ISA
