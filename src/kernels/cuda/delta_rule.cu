#include "kernels/cuda/delta_rule.h"

#include <algorithm>

#include "kernels/cuda/nonlinearities.cuh"
#include "kernels/cuda/state_line.cuh"

namespace samestep::cuda {
namespace {

// DeltaShape's functions are the host's.
struct DeltaSizes {
  explicit DeltaSizes(const DeltaShape& shape)
      : heads(shape.heads),
        group(shape.group()),
        key_dim(shape.key_dim),
        value_dim(shape.value_dim),
        key_width(shape.key_width()),
        inner(shape.inner()),
        channels(shape.channels()),
        query_scale(shape.query_scale()),
        window(shape.convolution().window_values()),
        state(shape.state_values()) {}

  int heads, group, key_dim, value_dim, key_width, inner, channels;
  float query_scale;
  int64_t window, state;
};

// A line for each channel of the values. Each normalises the query and the key for itself.
template <int kPasses>
__global__ void __launch_bounds__(kLineThreads) delta_kernel(DeltaStep args, DeltaSizes sizes) {
  wait_for_earlier_kernels();
  const LinePlace line(sizes.inner, sizes.key_dim);
  const int head = line.index / sizes.value_dim;
  const Trunk trunk = args.trunks[blockIdx.x];
  const auto in_slot = [&](int64_t slot) {
    return args.store + slot * (sizes.window + sizes.state) + sizes.window +
           int64_t{line.index} * sizes.key_dim;
  };
  Line<kPasses> state;
  if (trunk.from_slot != kNoState) state = {in_slot(trunk.from_slot), line.size};
  const float rate = -expf(args.a_log[head]);
  const float dt_bias = args.dt_bias[head];
  for (int64_t row = trunk.row; row < trunk.row + trunk.rows; ++row) {
    const float* convolved = args.scratch + row * sizes.channels;
    const float* shared = convolved + int64_t{head / sizes.group} * sizes.key_dim;
    const Line<kPasses> query(shared, line.size);
    const Line<kPasses> key(shared + sizes.key_width, line.size);
    const float value = convolved[2 * sizes.key_width + line.index];
    const uint16_t* gates = args.gates + 2 * row * sizes.heads + head;
    const float write = sigmoid(widen(gates[0]));
    const float decay = expf(rate * softplus(widen(gates[sizes.heads]) + dt_bias));
    const float key_scale = rsqrtf(key.dot(key) + kDeltaNormEpsilon);
    const float query_scale = rsqrtf(query.dot(query) + kDeltaNormEpsilon) * sizes.query_scale;
    const float error = fmaf(state.dot(key), -decay * key_scale, value);
    state.update(decay, write * error * key_scale, key);
    const float out = state.dot(query) * query_scale;
    if (!line.writes) continue;
    args.out[row * sizes.inner + line.index] = out;
    if (args.errors != nullptr) args.errors[row * sizes.inner + line.index] = error;
  }
  if (trunk.to_slot != kNoState) state.save(in_slot(trunk.to_slot), line.size);
}

// One line of one run. The state has `per_head` lines of `size` values for each head.
template <int kPasses>
struct Sweep {
  __device__ Sweep(const DeltaGradient& args, const DeltaSizes& sizes, int per_head, int size)
      : args(args),
        sizes(sizes),
        run(args.runs[blockIdx.x]),
        line(sizes.heads * per_head, size),
        head(line.index / per_head),
        within(line.index % per_head),
        offset(int64_t{line.index} * size) {}

  __device__ bool is_trunk() const { return run.trunk == blockIdx.x; }
  __device__ bool is_marked(int64_t row) const { return (row - run.row) % kDeltaMarkRows == 0; }
  __device__ float* carried(int64_t of_run) const {
    return args.carried + of_run * sizes.state + offset;
  }
  __device__ float* mark(int64_t row) const {
    return args.marks + (row / kDeltaMarkRows + blockIdx.x) * sizes.state + offset;
  }

  // Where the head's values begin.
  __device__ int64_t key_at(int64_t row) const {
    return row * sizes.key_width + int64_t{head / sizes.group} * sizes.key_dim;
  }
  __device__ int64_t value_at(int64_t row) const {
    return row * sizes.inner + int64_t{head} * sizes.value_dim;
  }
  __device__ int64_t term_at(int64_t row) const {
    return (row * sizes.heads + head) * sizes.key_dim + within;
  }
  __device__ float write(int64_t row) const { return args.writes[row * sizes.heads + head]; }
  __device__ float decay(int64_t row) const { return args.decays[row * sizes.heads + head]; }
  __device__ Line<kPasses> vector(const float* from) const { return {from, line.size}; }

  // What the branches have passed back, in their order.
  __device__ Line<kPasses> from_branches() const {
    Line<kPasses> sum;
    for (int64_t i = 1; i <= run.branches; ++i) sum.update(1, 1, vector(carried(blockIdx.x + i)));
    return sum;
  }

  const DeltaGradient& args;
  const DeltaSizes& sizes;
  DeltaRun run;
  LinePlace line;
  int head;
  int within;
  int64_t offset;
};

template <int kPasses>
__global__ void __launch_bounds__(kLineThreads)
    values_kernel(const __grid_constant__ DeltaGradient args,
                  const __grid_constant__ DeltaSizes sizes, bool of_trunks) {
  const Sweep<kPasses> at(args, sizes, sizes.value_dim, sizes.key_dim);
  if (at.is_trunk() != of_trunks) return;
  Line<kPasses> d_state = at.from_branches();
  for (int64_t row = at.run.row + at.run.rows - 1; row >= at.run.row; --row) {
    const Line<kPasses> key = at.vector(args.keys + at.key_at(row));
    const float decay = at.decay(row);
    d_state.update(1, args.d_out[at.value_at(row) + at.within],
                   at.vector(args.queries + at.key_at(row)));
    const float d_value = at.write(row) * d_state.dot(key);
    d_state.update(decay, -decay * d_value, key);
    if (at.line.writes) args.d_values[at.value_at(row) + at.within] = d_value;
  }
  d_state.save(at.carried(blockIdx.x), at.line.size);
}

// This and the next have a line for each channel of the keys.
template <int kPasses>
__global__ void __launch_bounds__(kLineThreads)
    written_keys_kernel(const __grid_constant__ DeltaGradient args,
                        const __grid_constant__ DeltaSizes sizes, bool of_trunks) {
  const Sweep<kPasses> at(args, sizes, sizes.key_dim, sizes.value_dim);
  if (at.is_trunk() != of_trunks) return;
  Line<kPasses> d_state = at.from_branches();
  for (int64_t row = at.run.row + at.run.rows - 1; row >= at.run.row; --row) {
    const Line<kPasses> error = at.vector(args.errors + at.value_at(row));
    const Line<kPasses> d_value = at.vector(args.d_values + at.value_at(row));
    const float decay = at.decay(row);
    d_state.update(1, args.queries[at.key_at(row) + at.within],
                   at.vector(args.d_out + at.value_at(row)));
    const float written = at.write(row) * d_state.dot(error);
    d_state.update(decay, -decay * args.keys[at.key_at(row) + at.within], d_value);
    if (at.line.writes) args.d_keys[at.term_at(row)] = written;
    if (at.is_marked(row)) d_state.save(at.mark(row), at.line.size);
  }
  d_state.save(at.carried(blockIdx.x), at.line.size);
}

template <int kPasses>
__global__ void __launch_bounds__(kLineThreads)
    the_rest_kernel(const __grid_constant__ DeltaGradient args,
                    const __grid_constant__ DeltaSizes sizes, bool of_trunks) {
  const Sweep<kPasses> at(args, sizes, sizes.key_dim, sizes.value_dim);
  if (at.is_trunk() != of_trunks) return;
  Line<kPasses> state;
  if (!of_trunks) state = at.vector(at.carried(at.run.trunk));
  float overlap = 0;
  for (int64_t row = at.run.row; row < at.run.row + at.run.rows; ++row) {
    if (at.is_marked(row)) overlap = state.dot(at.vector(at.mark(row)));
    const Line<kPasses> error = at.vector(args.errors + at.value_at(row));
    const Line<kPasses> d_out = at.vector(args.d_out + at.value_at(row));
    const float key = args.keys[at.key_at(row) + at.within];
    const float decay = at.decay(row);
    const float read = -decay * state.dot(at.vector(args.d_values + at.value_at(row)));
    state.update(decay, at.write(row) * key, error);
    const float d_query = state.dot(d_out);
    if (!at.line.writes) continue;
    const float written = args.d_keys[at.term_at(row)];
    args.d_keys[at.term_at(row)] = written + read;
    args.d_queries[at.term_at(row)] = d_query;
    args.d_log_decays[at.term_at(row)] = overlap;
    overlap += key * (written - read) - args.queries[at.key_at(row) + at.within] * d_query;
  }
  state.save(at.carried(blockIdx.x), at.line.size);
}

template <int kPasses>
void sweep_thrice(const DeltaGradient& args, Stream stream) {
  const DeltaSizes sizes(args.shape);
  const auto sweep = [&](auto kernel, int64_t per_head, bool trunks_first) {
    for (const bool of_trunks : {trunks_first, !trunks_first}) {
      launch(kernel, grid_of_lines(args.run_count, sizes.heads * per_head), kLineThreads, 0, stream,
             args, sizes, of_trunks);
    }
  };
  sweep(values_kernel<kPasses>, sizes.value_dim, false);
  sweep(written_keys_kernel<kPasses>, sizes.key_dim, false);
  sweep(the_rest_kernel<kPasses>, sizes.key_dim, true);
}

}  // namespace

bool supports(const DeltaShape& shape) {
  return std::max(shape.key_dim, shape.value_dim) <= kLongestLine && shape.taps <= kMostTaps;
}

void delta_step(const DeltaStep& args, Stream stream) {
  const DeltaShape& shape = args.shape;
  convolve({shape.convolution(), args.trunk_count, args.trunks, args.qkv, shape.channels(),
            args.taps, nullptr, args.store, args.scratch},
           stream);
  launch_early(
      is_short_line(shape.key_dim) ? delta_kernel<kMostPasses / 2> : delta_kernel<kMostPasses>,
      grid_of_lines(args.trunk_count, shape.inner()), kLineThreads, 0, stream, args,
      DeltaSizes(shape));
}

void delta_backward(const DeltaGradient& args, Stream stream) {
  if (is_short_line(std::max(args.shape.key_dim, args.shape.value_dim)))
    return sweep_thrice<kMostPasses / 2>(args, stream);
  sweep_thrice<kMostPasses>(args, stream);
}

}  // namespace samestep::cuda
