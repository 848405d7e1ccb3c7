#include "kernels/cuda/norms.h"

#include <algorithm>

#include "core/types.h"
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/quad.cuh"

// Each kernel reads its values twice, to sum and then to scale. The second read comes from cache,
// and spares them any limit on widths.
namespace samestep::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostNormThreads = 512;
constexpr int kHeadLanes = 16;  // A quad from each half of a head of 128.

// The gradient of x * scale, where scale is x's inverse RMS and `overlap` is mean(x * dy).
__device__ Quad through_norm(const Quad& x, const Quad& dy, float scale, float overlap) {
  const float pull = overlap * scale * scale;
  return map_quads([=](float value, float d) { return (d - value * pull) * scale; }, x, dy);
}

// The group of columns that a block normalises.
struct Group {
  __device__ explicit Group(const RmsNorm& args)
      : size(static_cast<int>(args.width) / static_cast<int>(args.groups)),
        offset(int64_t{blockIdx.x} * size),
        x(args.x + offset),
        weight(args.weight + int64_t{size} * (blockIdx.x % static_cast<unsigned>(args.groups))) {}

  template <class Body>
  __device__ void for_each_quad(const Body& body) const {
    const int step = blockDim.x * kQuad;
    for (int at = threadIdx.x * kQuad; at < size; at += step) body(at, load_quad(x, at, size));
  }

  int size;
  int64_t offset;
  const float* x;
  const float* weight;
};

__global__ void __launch_bounds__(kMostNormThreads) rms_norm_kernel(RmsNorm args, uint16_t* y) {
  wait_for_earlier_kernels();
  const Group group(args);
  float squares = 0;
  group.for_each_quad([&](int, const Quad& x) { squares = add_dot(x, x, squares); });
  const float scale = rsqrtf(block_sum(squares) / group.size + args.eps);
  group.for_each_quad([&](int at, const Quad& x) {
    const Quad weight = load_quad(group.weight, at, group.size);
    store_quad(y + group.offset, at, group.size, x * scale * weight);
  });
}

__global__ void __launch_bounds__(kMostNormThreads)
    rms_norm_backward_kernel(RmsNorm args, const uint16_t* dy, const float* d_residual, float* dx,
                             float* scales) {
  const Group group(args);
  const auto d_unit = [&](int at) {
    return load_quad(dy + group.offset, at, group.size) * load_quad(group.weight, at, group.size);
  };
  float squares = 0;
  float overlap = 0;
  group.for_each_quad([&](int at, const Quad& x) {
    squares = add_dot(x, x, squares);
    overlap = add_dot(x, d_unit(at), overlap);
  });
  const float scale = rsqrtf(block_sum(squares) / group.size + args.eps);
  overlap = block_sum(overlap) / group.size;
  group.for_each_quad([&](int at, const Quad& x) {
    Quad d = through_norm(x, d_unit(at), scale, overlap);
    if (d_residual != nullptr) d = d + load_quad(d_residual + group.offset, at, group.size);
    store_quad(dx + group.offset, at, group.size, d);
  });
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
}

// It depends on the width alone, and so does the order of the sum.
int threads_for(const RmsNorm& args) {
  const int64_t quads = ceil_div(args.width / args.groups, kQuad);
  return std::clamp<int64_t>(round_up(quads, kWarpSize), kWarpSize, kMostNormThreads);
}

// The values that RoPE mixes: a quad of the first half of what it rotates, and its partner in the
// second. The rest of a head is paired up likewise.
struct Pair {
  Quad low;
  Quad high;
};

// The head that kHeadLanes lanes work on. Lanes past a row's last head find it empty.
class Head {
 public:
  __device__ explicit Head(const HeadNormRope& args) {
    const int64_t rotated = args.shape.heads + args.shape.kv_heads;
    const int64_t heads = rotated + args.shape.kv_heads;
    const int64_t head = number();
    size = head < heads ? args.shape.head_dim : 0;
    index = blockIdx.x * heads + head;
    turned_ = max(size - static_cast<int>(args.unrotated), 0);
    if (head >= rotated) return;
    weight = head < args.shape.heads ? args.query_weight : args.key_weight;
    if (args.rope_table != nullptr) rope_table_ = args.rope_table + int64_t{blockIdx.x} * turned_;
  }

  // Within its row.
  __device__ static int number() { return (blockIdx.y * kThreads + threadIdx.x) / kHeadLanes; }

  template <class Body>
  __device__ void for_each_pair(const Body& body) const {
    const int first = threadIdx.x % kHeadLanes * kQuad;
    for (int at = first; at < section_of(0).middle; at += kHeadLanes * kQuad) body(at);
    if (turned_ == size) return;
    for (int at = turned_ + first; at < section_of(turned_).middle; at += kHeadLanes * kQuad)
      body(at);
  }

  __device__ Pair read(const uint16_t* rows, int at) const {
    return pair_of(rows + index * size, at);
  }

  __device__ uint16_t* in(uint16_t* rows) const { return rows + index * size; }

  __device__ void write(uint16_t* head, int at, const Pair& pair) const {
    const auto [begin, middle, end] = section_of(at);
    store_quad(head, at, middle, pair.low);
    store_quad(head, middle + at - begin, end, pair.high);
  }

  __device__ Pair weighted(const Pair& pair, int at) const {
    if (weight == nullptr) return pair;
    const Pair by = pair_of(weight, at);
    return {pair.low * by.low, pair.high * by.high};
  }

  // A direction of -1 applies the inverse rotation.
  __device__ Pair rotated(const Pair& pair, int at, float direction) const {
    if (rope_table_ == nullptr || at >= turned_) return pair;
    const Pair cos_sin = pair_of(rope_table_, at);
    const auto mix = [](float a, float cosine, float b, float sine) {
      return fmaf(a, cosine, b * sine);
    };
    return {map_quads(mix, pair.low, cos_sin.low, pair.high, cos_sin.high * -direction),
            map_quads(mix, pair.high, cos_sin.low, pair.low, cos_sin.high * direction)};
  }

  // The mean of a * b over the head, or 0 if it has no norm. The whole warp must call it.
  template <class A, class B>
  __device__ float mean_product(const A& a_at, const B& b_at) const {
    float sum = 0;
    if (weight != nullptr) {
      for_each_pair([&](int at) {
        const Pair a = a_at(at);
        const Pair b = b_at(at);
        sum = add_dot(a.high, b.high, add_dot(a.low, b.low, sum));
      });
    }
    return warp_sum<kHeadLanes>(sum) / max(size, 1);
  }

  int size;
  int64_t index;                  // Among all rows' heads.
  const float* weight = nullptr;  // Null if it is not normalised.

 private:
  struct Section {
    int begin, middle, end;
  };

  __device__ Section section_of(int at) const {
    const int begin = at < turned_ ? 0 : turned_;
    const int end = at < turned_ ? turned_ : size;
    return {begin, (begin + end + 1) / 2, end};
  }

  template <class Value>
  __device__ Pair pair_of(const Value* head, int at) const {
    const auto [begin, middle, end] = section_of(at);
    return {load_quad(head, at, middle), load_quad(head, middle + at - begin, end)};
  }

  int turned_;
  const float* rope_table_ = nullptr;
};

// A row's keys and values are adjacent in the projection, as they are in a slot.
__device__ uint16_t* destination_of(const Head& head, const HeadNormRope& args, uint16_t* y) {
  const int64_t in_slot = Head::number() - args.shape.heads;
  const int64_t stored_heads = (args.shape.values_are_keys ? 1 : 2) * args.shape.kv_heads;
  if (args.store == nullptr || in_slot < 0 || in_slot >= stored_heads || args.slots[blockIdx.x] < 0)
    return head.in(y);
  return args.store + (stored_heads * args.slots[blockIdx.x] + in_slot) * head.size;
}

__global__ void __launch_bounds__(kThreads) head_norm_rope_kernel(HeadNormRope args, uint16_t* y) {
  wait_for_earlier_kernels();
  const Head head(args);
  const auto x_at = [&](int at) { return head.read(args.qkv, at); };
  const float mean_square = head.mean_product(x_at, x_at);
  const float scale = head.weight == nullptr ? 1 : rsqrtf(mean_square + args.eps);
  uint16_t* to = destination_of(head, args, y);
  head.for_each_pair([&](int at) {
    const Pair x = x_at(at);
    head.write(to, at, head.rotated(head.weighted({x.low * scale, x.high * scale}, at), at, 1));
  });
}

__global__ void __launch_bounds__(kThreads)
    head_norm_rope_backward_kernel(HeadNormRope args, const uint16_t* dy, uint16_t* dx,
                                   float* scales) {
  const Head head(args);
  const auto x_at = [&](int at) { return head.read(args.qkv, at); };
  const auto d_unit = [&](int at) {
    return head.weighted(head.rotated(head.read(dy, at), at, -1), at);
  };
  const float scale = rsqrtf(head.mean_product(x_at, x_at) + args.eps);
  const float overlap = head.mean_product(x_at, d_unit);
  if (head.weight == nullptr) {
    return head.for_each_pair([&](int at) { head.write(head.in(dx), at, d_unit(at)); });
  }
  head.for_each_pair([&](int at) {
    const Pair x = x_at(at);
    const Pair d = d_unit(at);
    head.write(
        head.in(dx), at,
        {through_norm(x.low, d.low, scale, overlap), through_norm(x.high, d.high, scale, overlap)});
  });
  if (threadIdx.x % kHeadLanes == 0) scales[head.index] = scale;
}

__global__ void __launch_bounds__(kThreads) rope_table_kernel(RopeTable args) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / args.pairs;
  if (row >= args.rows) return;
  const int64_t pair = index % args.pairs;
  const float angle = static_cast<float>(args.positions[row]) * args.frequencies[pair];
  args.table[2 * row * args.pairs + pair] = cosf(angle);
  args.table[(2 * row + 1) * args.pairs + pair] = sinf(angle);
}

int64_t heads_in_row(const AttentionShape& shape) { return shape.heads + 2 * shape.kv_heads; }

dim3 grid_of(const HeadNormRope& args) {
  return dim3(args.rows, ceil_div(heads_in_row(args.shape), kThreads / kHeadLanes));
}

// A weight's gradient is the sum over rows of x * scale * dy, after undoing any RoPE rotation of
// dy. Rows are summed in parts, and then the parts are summed.
template <class Value>
struct WeightTerms {
  int64_t rows;
  int64_t width;
  int columns;  // Those at the start of a row that were normalised.
  int size;     // Of each group or head.
  const Value* x;
  const uint16_t* dy;
  const float* scales;  // [rows, width / size]
  const float* rope_table = nullptr;
  int turned = 0;  // Of each head's values.
};

int64_t parts_of(int64_t rows) { return std::min<int64_t>(ceil_div(rows, 16), 128); }

template <class Value>
__global__ void __launch_bounds__(kThreads)
    sum_parts_kernel(WeightTerms<Value> terms, float* parts) {
  const int column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= terms.columns) return;
  const int half = terms.turned / 2;
  const int within = column % terms.size;
  const int to_partner = within < half ? half : -half;
  const int64_t groups = terms.width / terms.size;
  float sum = 0;
#pragma unroll 4
  for (int64_t row = blockIdx.y; row < terms.rows; row += gridDim.y) {
    const int64_t at = row * terms.width + column;
    float d = widen(terms.dy[at]);
    if (terms.rope_table != nullptr && within < terms.turned) {
      const float* cos_sin = terms.rope_table + row * terms.turned + within % half;
      d = fmaf(d, cos_sin[0],
               widen(terms.dy[at + to_partner]) * (within < half ? cos_sin[half] : -cos_sin[half]));
    }
    sum = fmaf(widen(terms.x[at]) * terms.scales[row * groups + column / terms.size], d, sum);
  }
  parts[int64_t{blockIdx.y} * terms.columns + column] = sum;
}

// Some columns of the parts, which hold `copies` uses of a weight side by side.
struct PartialSums {
  const float* first;
  int parts;
  int stride;
  int copies;
  int size;
};

// A lane for each of the weight's values, and a warp for each share of their terms.
__global__ void __launch_bounds__(kThreads) add_parts_kernel(PartialSums sums, float* gradient) {
  constexpr int kWarps = kThreads / kWarpSize;
  auto& shares = static_shared<float[kWarps][kWarpSize]>();
  const int column = blockIdx.x * kWarpSize + lane_index();
  float sum = 0;
  for (int part = warp_index(); part < sums.parts && column < sums.size; part += kWarps) {
    const float* terms = sums.first + int64_t{part} * sums.stride + column;
    for (int64_t copy = 0; copy < sums.copies; ++copy) sum += terms[copy * sums.size];
  }
  shares[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() != 0 || column >= sums.size) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += shares[warp][lane_index()];
  gradient[column] += sum;
}

// Returns the sums as if one weight spanned all the columns.
template <class Value>
PartialSums sum_parts(const WeightTerms<Value>& terms, float* scratch, Stream stream) {
  const int parts = parts_of(terms.rows);
  const dim3 grid(ceil_div(terms.columns, kThreads), parts);
  launch(sum_parts_kernel<Value>, grid, kThreads, 0, stream, terms, scratch);
  return {scratch, parts, terms.columns, 1, terms.columns};
}

void add_parts(const PartialSums& sums, float* gradient, Stream stream) {
  if (gradient == nullptr || sums.parts == 0) return;
  launch(add_parts_kernel, ceil_div(sums.size, kWarpSize), kThreads, 0, stream, sums, gradient);
}

}  // namespace

void rms_norm(const RmsNorm& args, uint16_t* y, Stream stream) {
  launch_early(rms_norm_kernel, args.rows * args.groups, threads_for(args), 0, stream, args, y);
}

int64_t backward_scratch(const RmsNorm& args) {
  return args.rows * args.groups + parts_of(args.rows) * args.width;
}

void rms_norm_backward(const RmsNorm& args, const uint16_t* dy, const float* d_residual, float* dx,
                       float* d_weight, float* scratch, Stream stream) {
  const int64_t groups = args.rows * args.groups;
  launch(rms_norm_backward_kernel, groups, threads_for(args), 0, stream, args, dy, d_residual, dx,
         scratch);
  if (d_weight == nullptr) return;
  const int columns = args.width;
  const int size = args.width / args.groups;
  const WeightTerms<float> terms{args.rows, args.width, columns, size, args.x, dy, scratch};
  add_parts(sum_parts(terms, scratch + groups, stream), d_weight, stream);
}

void rope_table(const RopeTable& args, Stream stream) {
  launch(rope_table_kernel, ceil_div(args.rows * args.pairs, kThreads), kThreads, 0, stream, args);
}

void head_norm_rope(const HeadNormRope& args, uint16_t* y, Stream stream) {
  launch_early(head_norm_rope_kernel, grid_of(args), kThreads, 0, stream, args, y);
}

int64_t backward_scratch(const HeadNormRope& args) {
  if (args.query_weight == nullptr) return 0;
  return args.rows * heads_in_row(args.shape) + parts_of(args.rows) * args.shape.width();
}

void head_norm_rope_backward(const HeadNormRope& args, const uint16_t* dy, uint16_t* dx,
                             float* d_query_weight, float* d_key_weight, float* scratch,
                             Stream stream) {
  launch(head_norm_rope_backward_kernel, grid_of(args), kThreads, 0, stream, args, dy, dx, scratch);
  if (args.query_weight == nullptr) return;
  if (d_query_weight == nullptr && d_key_weight == nullptr) return;
  const AttentionShape& shape = args.shape;
  const int columns = shape.query_width() + shape.kv_width();
  const int size = shape.head_dim;
  const WeightTerms<uint16_t> terms{
      args.rows, shape.width(),   columns,
      size,      args.qkv,        dy,
      scratch,   args.rope_table, size - static_cast<int>(args.unrotated)};
  PartialSums sums = sum_parts(terms, scratch + args.rows * heads_in_row(shape), stream);
  sums.size = size;
  sums.copies = shape.heads;
  add_parts(sums, d_query_weight, stream);
  sums.first += shape.query_width();
  sums.copies = shape.kv_heads;
  add_parts(sums, d_key_weight, stream);
}

}  // namespace samestep::cuda
