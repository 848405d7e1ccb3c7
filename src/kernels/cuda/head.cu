#include "kernels/cuda/head.h"

#include <cmath>

#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/quad.cuh"

// A block for each row. Probability is summed in fixed point, where sums are exact in any order. So
// histograms may use atomics and still repeat, and a search always ends on an id that has weight.
namespace samestep::cuda {
namespace {

using Mass = uint64_t;

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kQuadsAhead = 4;  // One block has to keep many loads in flight.
// The likeliest id weighs 2^kMassBits, and a whole vocabulary less than 2^63.
constexpr int kMassBits = 40;
constexpr float kUnitMass = static_cast<float>(Mass{1} << kMassBits);
constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
constexpr uint32_t kSignBit = 0x80000000U;

// Unsigned integers in the order of the floats. Both zeros are one, and NaN is highest.
__device__ uint32_t rank_of(float value) {
  if (value != value) return ~0U;
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

__device__ float value_of(uint32_t rank) {
  return __uint_as_float((rank & kSignBit) != 0 ? rank & ~kSignBit : ~rank);
}

// Where a point falls when the threads' amounts are laid end to end.
struct Landing {
  int thread;
  Mass beyond;  // How far into that thread's amount.
};

// The point must be less than their sum.
__device__ Landing locate(Mass amount, Mass point) {
  auto& of_warps = static_shared<Mass[kWarps]>();
  auto& landing = static_shared<Landing>();
  Mass through = amount;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Mass earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_index() >= distance) through += earlier;
  }
  if (lane_index() == kWarpSize - 1) of_warps[warp_index()] = through;
  __syncthreads();
  for (int warp = 0; warp < warp_index(); ++warp) through += of_warps[warp];
  const Mass before = through - amount;
  if (before <= point && point < through) landing = {static_cast<int>(threadIdx.x), point - before};
  __syncthreads();
  return landing;
}

// Logits crowd into a few leading digits, so lanes add to different copies of each bin. Shared
// memory adds only 32 bits natively, so the carry is added by hand.
struct Histogram {
  static constexpr int kCopies = 16;

  __device__ void clear() {
    for (int i = threadIdx.x; i < kDigits * kCopies; i += kThreads) low[i] = high[i] = 0;
  }

  __device__ void add(uint32_t digit, Mass amount) {
    if (amount == 0) return;
    const uint32_t bin = digit * kCopies + threadIdx.x % kCopies;
    const auto lower = static_cast<uint32_t>(amount);
    const uint32_t carry = atomicAdd(&low[bin], lower) > ~lower ? 1 : 0;
    const uint32_t upper = static_cast<uint32_t>(amount >> 32) + carry;
    if (upper != 0) atomicAdd(&high[bin], upper);
  }

  __device__ Mass total(int digit) const {
    Mass sum = 0;
    for (int i = 0; i < kCopies; ++i) {
      const int bin = digit * kCopies + (digit / 2 + i) % kCopies;  // Lanes read different banks.
      sum += (Mass{high[bin]} << 32) + low[bin];
    }
    return sum;
  }

  uint32_t low[kDigits * kCopies];
  uint32_t high[kDigits * kCopies];
};

// The policy at one position. The sampler and the trainer both get their numbers from here. The
// whole block makes it, and every thread holds the same copy.
class Distribution {
 public:
  __device__ __forceinline__ Distribution(const Logits& logits, int64_t row,
                                          const SamplingFilter& filter)
      : logits_(logits.data + row * logits.vocab),
        vocab_(logits.vocab),
        scale_(filter.temperature == 0 ? 1 : static_cast<float>(1 / filter.temperature)) {
    find_peak();
    if (!isfinite(peak_) || !isfinite(scale_) || scale_ <= 0) return;
    const bool filters = filter.temperature != 0;
    if (filters && filter.top_k > 0 && filter.top_k < vocab_) {
      threshold_ = select(filter.top_k - 1, [](float) { return Mass{1}; });
    }
    weigh();
    if (filters && filter.top_p < 1) {
      const double last = ceil(filter.top_p * static_cast<double>(kept_)) - 1;
      threshold_ = select(point_in_kept(last), [&](float logit) { return mass_of(logit); });
      weigh();
    }
  }

  // NaN for an id outside the vocabulary, or if the row is no distribution.
  __device__ float logit(int64_t id) const {
    return total_ != 0 && id >= 0 && id < vocab_ ? logits_[id] : NAN;
  }

  __device__ float logprob(float logit) const {
    return logit < threshold_ ? -INFINITY : log_share(logit, kept_);
  }
  __device__ float unfiltered_logprob(float logit) const { return log_share(logit, total_); }

  __device__ int likeliest() const { return likeliest_; }

  // Narrows the ids down to one warp's span of them, until there is a thread for each.
  __device__ __forceinline__ int draw(double uniform) const {
    if (total_ == 0) return likeliest_;
    Mass point = point_in_kept(uniform * static_cast<double>(kept_));
    int begin = 0;
    int end = vocab_;
    while (end - begin > kThreads) {
      const int span = ((end - begin - 1) / (kWarps * kQuad) + 1) * kQuad;
      const int first = begin + warp_index() * span;
      Mass mass = 0;
      visit<kWarpSize>(first, min(first + span, end), [&](int, float x) { mass += kept_mass(x); });
      mass = warp_sum(mass);
      const Landing landing = locate(lane_index() == 0 ? mass : 0, point);
      point = landing.beyond;
      begin += landing.thread / kWarpSize * span;
      end = min(begin + span, end);
    }
    const int id = begin + threadIdx.x;
    return begin + locate(id < end ? kept_mass(logits_[id]) : 0, point).thread;
  }

  __device__ __forceinline__ void differentiate(int64_t target, float d_logprob, float d_unfiltered,
                                                uint16_t* d_logits) const {
    const float of_target = logit(target);
    __syncthreads();  // Every thread has read it.
    if (of_target < threshold_ || of_target == -INFINITY) d_logprob = 0;
    if (of_target != of_target) d_unfiltered = NAN;
    const float of_all = -d_unfiltered * scale_ / (total_ / kUnitMass);
    const float of_kept = of_all - d_logprob * scale_ / (kept_ / kUnitMass);
    visit_quads<kThreads>(0, vocab_, [&](int at, Quad quad) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        quad[i] = weight_of(quad[i]) * (quad[i] < threshold_ ? of_all : of_kept);
        if (at + i == target) quad[i] += (d_logprob + d_unfiltered) * scale_;
      }
      d_logits != nullptr ? store_quad(d_logits, at, vocab_, quad)
                          : store_quad(logits_, at, vocab_, quad);
    });
  }

 private:
  // kLanes threads share the ids. The last quad is padded with -inf, which changes no result.
  template <int kLanes, class Body>
  __device__ __forceinline__ void visit_quads(int begin, int end, const Body& body) const {
    constexpr int kStride = kLanes * kQuad;
    for (int at = begin + threadIdx.x % kLanes * kQuad; at < end; at += kQuadsAhead * kStride) {
      Quad quads[kQuadsAhead];
#pragma unroll
      for (int i = 0; i < kQuadsAhead; ++i) {
        quads[i] = load_quad(logits_, at + i * kStride, end, -INFINITY);
      }
#pragma unroll
      for (int i = 0; i < kQuadsAhead; ++i) {
        if (at + i * kStride < end) body(at + i * kStride, quads[i]);
      }
    }
  }

  template <int kLanes, class Body>
  __device__ __forceinline__ void visit(int begin, int end, const Body& body) const {
    visit_quads<kLanes>(begin, end, [&](int at, const Quad& quad) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) body(at + i, quad[i]);
    });
  }

  // A tie goes to the lower id.
  __device__ __forceinline__ void find_peak() {
    uint64_t best = 0;
    visit<kThreads>(0, vocab_, [&](int id, float logit) {
      best = max(best, uint64_t{rank_of(logit)} << 32 | ~static_cast<uint32_t>(id));
    });
    best = block_reduce(best, [](uint64_t a, uint64_t b) { return max(a, b); });
    peak_ = value_of(best >> 32);
    likeliest_ = ~static_cast<uint32_t>(best);
  }

  __device__ __forceinline__ void weigh() {
    Mass total = 0;
    Mass kept = 0;
    visit<kThreads>(0, vocab_, [&](int, float logit) {
      total += mass_of(logit);
      kept += kept_mass(logit);
    });
    total_ = block_sum(total);
    kept_ = threshold_ == -INFINITY ? total_ : block_sum(kept);
  }

  // The logit on which the point falls when the ids' amounts are laid end to end, likeliest first.
  // Its rank is found a digit at a time.
  template <class Amount>
  __device__ __forceinline__ float select(Mass point, const Amount& amount_of) const {
    auto& histogram = static_shared<Histogram>();
    uint32_t found = 0;
#pragma unroll 1
    for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
      histogram.clear();
      __syncthreads();
      visit<kThreads>(0, vocab_, [&](int, float logit) {
        const uint32_t leading = rank_of(logit) >> shift;
        if (leading / kDigits == found) histogram.add(leading % kDigits, amount_of(logit));
      });
      __syncthreads();
      const int digit = kDigits - 1 - static_cast<int>(threadIdx.x);
      const Landing landing = locate(digit >= 0 ? histogram.total(digit) : 0, point);
      found = found * kDigits + (kDigits - 1 - landing.thread);
      point = landing.beyond;
    }
    return value_of(found);
  }

  __device__ Mass point_in_kept(double point) const {
    return min(static_cast<Mass>(fmin(fmax(point, 0.0), static_cast<double>(kept_))), kept_ - 1);
  }

  __device__ float exponent_of(float logit) const { return __fmul_rn(logit - peak_, scale_); }
  __device__ float weight_of(float logit) const { return expf(exponent_of(logit)); }
  __device__ Mass mass_of(float logit) const { return weight_of(logit) * kUnitMass; }
  __device__ Mass kept_mass(float logit) const { return logit < threshold_ ? 0 : mass_of(logit); }

  __device__ float log_share(float logit, Mass mass) const {
    return exponent_of(logit) - log(static_cast<double>(mass) / kUnitMass);
  }

  float* logits_;
  int vocab_;
  float scale_;
  float peak_ = 0;
  int likeliest_ = 0;
  float threshold_ = -INFINITY;
  Mass total_ = 0;  // Stays 0 if the row is no distribution.
  Mass kept_ = 0;
};

__global__ void __launch_bounds__(kThreads)
    score_kernel(Logits logits, SamplingFilter filter, const int64_t* targets, float* logprobs) {
  const int64_t row = blockIdx.x;
  const Distribution policy(logits, row, filter);
  if (threadIdx.x != 0) return;
  const float logit = policy.logit(targets[row]);
  logprobs[2 * row] = policy.logprob(logit);
  logprobs[2 * row + 1] = policy.unfiltered_logprob(logit);
}

__global__ void __launch_bounds__(kThreads)
    score_backward_kernel(Logits logits, SamplingFilter filter, const int64_t* targets,
                          const float* d_logprobs, uint16_t* d_logits) {
  const int64_t row = blockIdx.x;
  const Distribution policy(logits, row, filter);
  policy.differentiate(targets[row], d_logprobs[2 * row], d_logprobs[2 * row + 1],
                       d_logits != nullptr ? d_logits + row * logits.vocab : nullptr);
}

__global__ void __launch_bounds__(kThreads)
    draw_kernel(Logits logits, const Draw* draws, DrawnToken* drawn) {
  wait_for_earlier_kernels();
  const Draw& draw = draws[blockIdx.x];
  const Distribution policy(logits, draw.row, draw.filter);
  const int token = draw.filter.temperature == 0 ? policy.likeliest() : policy.draw(draw.uniform);
  if (threadIdx.x == 0) drawn[blockIdx.x] = {token, policy.logprob(policy.logit(token))};
}

}  // namespace

bool supports_vocabulary(int64_t vocab) { return vocab >= 1 && vocab < 1 << (63 - kMassBits); }

void score(const Logits& logits, const SamplingFilter& filter, const int64_t* targets,
           float* logprobs, Stream stream) {
  launch(score_kernel, logits.rows, kThreads, 0, stream, logits, filter, targets, logprobs);
}

void differentiate_score(const Logits& logits, const SamplingFilter& filter, const int64_t* targets,
                         const float* d_logprobs, uint16_t* d_logits, Stream stream) {
  launch(score_backward_kernel, logits.rows, kThreads, 0, stream, logits, filter, targets,
         d_logprobs, d_logits);
}

void draw(const Logits& logits, const Draw* draws, int64_t count, DrawnToken* drawn,
          Stream stream) {
  launch_early(draw_kernel, count, kThreads, 0, stream, logits, draws, drawn);
}

}  // namespace samestep::cuda
