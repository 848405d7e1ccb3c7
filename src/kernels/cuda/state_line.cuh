#pragma once

#include "core/types.h"
#include "kernels/cuda/quad.cuh"

// A recurrent layer's state is made of lines, which do not mix. A few lanes keep one in their
// registers for a whole sequence.
namespace samestep::cuda {

constexpr int kLineThreads = 128;
constexpr int kLineLanes = 8;  // They move 128 adjacent bytes at a time.
constexpr int kLinePass = kLineLanes * kQuad;
constexpr int kMostPasses = 8;
constexpr int64_t kLongestLine = int64_t{kMostPasses} * kLinePass;

inline bool is_short_line(int64_t size) { return size <= kLongestLine / 2; }
inline dim3 grid_of_lines(int64_t sequences, int64_t lines) {
  return dim3(sequences, ceil_div(lines, kLineThreads / kLineLanes));
}

// Which line a lane works on. Lanes past the last stay for the shuffles, with an empty copy of it.
struct LinePlace {
  __device__ LinePlace(int lines, int line_size) {
    const int wanted = (blockIdx.y * kLineThreads + threadIdx.x) / kLineLanes;
    index = min(wanted, lines - 1);
    size = wanted == index ? line_size : 0;
    writes = wanted == index && threadIdx.x % kLineLanes == 0;
  }

  int index;
  int size;
  bool writes;  // One lane of each line does.
};

// A lane's share of a line, or of a vector as long.
template <int kPasses>
class Line {
 public:
  __device__ Line() : quads_{} {}
  __device__ Line(const float* from, int size) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) quads_[pass] = load_quad(from, at(pass), size);
  }

  __device__ void save(float* to, int size) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) store_quad(to, at(pass), size, quads_[pass]);
  }

  // this = decay * this + weight * other
  __device__ void update(float decay, float weight, const Line& other) {
    const auto mix = [=](float old, float term) { return fmaf(old, decay, weight * term); };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      quads_[pass] = map_quads(mix, quads_[pass], other.quads_[pass]);
  }

  // The whole warp must call it.
  __device__ float dot(const Line& other) const {
    float sum = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sum = add_dot(quads_[pass], other.quads_[pass], sum);
    return warp_sum<kLineLanes>(sum);
  }

 private:
  __device__ static int at(int pass) { return pass * kLinePass + threadIdx.x % kLineLanes * kQuad; }

  Quad quads_[kPasses];
};

}  // namespace samestep::cuda
