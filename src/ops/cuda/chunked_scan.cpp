#include "ops/cuda/chunked_scan.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/index.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include <limits>

#include "ops/portable/weights.h"

// For repeatable results on CUDA, rows are gathered by `index`, whose backward sorts where
// index_select's uses atomics, and running sums are products with a triangle of ones.
namespace samestep::cuda {
namespace {

constexpr int64_t kRows = ScanPlan::kChunkRows;

using portable::read;

Tensor gather(const Tensor& table, const Tensor& rows) {
  return at::index(table, c10::List<std::optional<Tensor>>{std::optional(rows)});
}

// From [chunks, kRows, parts * size] to [chunks, parts, kRows, size].
Tensor split_into(int64_t parts, const Tensor& values) {
  return values.unflatten(2, {parts, -1}).transpose(1, 2);
}

// [chunks, kRows, channels]. The bias may be empty.
Tensor convolve_chunks(const Tensor& x, const Weight& weight, const Weight& bias,
                       const ScanPlan& plan) {
  const Tensor history = gather(at::cat({x, x.new_zeros({1, x.size(1)})}), plan.inputs);
  const auto taps = read(weight).flatten(1).unbind(1);
  Tensor sums = history.narrow(1, 0, kRows) * taps[0];
  for (int64_t tap = 1; tap < std::ssize(taps); ++tap)
    sums = sums.addcmul(history.narrow(1, tap, kRows), taps[tap]);
  return at::silu(bias.values.defined() ? sums + read(bias) : sums);
}

class Scan {
 public:
  Scan(const MambaShape& shape, const MambaWeights& weights, const ScanPlan& plan)
      : shape_(shape), weights_(weights), plan_(plan), chunks_(plan.inputs.size(0)) {}

  Tensor run(const Tensor& projected) const {
    const int64_t shared = shape_.groups * shape_.state;
    const auto parts =
        projected.split_with_sizes({shape_.inner(), shape_.channels(), shape_.heads}, 1);
    const auto xbc = convolve_chunks(parts[1], weights_.taps, weights_.conv_bias, plan_)
                         .split_with_sizes({shape_.inner(), shared, shared}, 2);
    const Tensor x = split_into(shape_.heads, xbc[0]);
    const Tensor b = split_into(shape_.groups, xbc[1]);
    const Tensor c = split_into(shape_.groups, xbc[2]);
    // A step of zero leaves the state as it is. These two are [chunks, heads, kRows].
    const Tensor step = at::softplus(gather(parts[2], plan_.chunk_rows) + read(weights_.dt_bias))
                            .masked_fill(plan_.is_padding.unsqueeze(2), 0)
                            .transpose(1, 2);
    const Tensor log_decay = step * -read(weights_.a_log).exp().unsqueeze(1);
    const Tensor fed = x * step.unsqueeze(3);

    const Tensor states = carry(chunk_terms(fed, b, log_decay), log_decay.sum(2));
    const Tensor y = within_chunks(fed, b, c, log_decay) + from_states(states, c, log_decay) +
                     x * read(weights_.skip).view({-1, 1, 1});
    return gather(y.transpose(1, 2).reshape({-1, shape_.inner()}), plan_.places) *
           at::silu(parts[0]);
  }

 private:
  // Along the last dimension: the sum up to and including each value, or of those after it.
  static Tensor sums_through(const Tensor& values) { return values.matmul(ones(values).triu()); }
  static Tensor sums_after(const Tensor& values) { return values.matmul(ones(values).tril(-1)); }
  static Tensor ones(const Tensor& values) {
    return values.new_ones({values.size(-1), values.size(-1)});
  }

  // What each row takes from the rows of its own chunk.
  Tensor within_chunks(const Tensor& fed, const Tensor& b, const Tensor& c,
                       const Tensor& log_decay) const {
    const Tensor through = sums_through(log_decay);
    const Tensor future = through.new_ones({kRows, kRows}, at::kBool).triu(1);
    const Tensor decays = (through.unsqueeze(3) - through.unsqueeze(2))
                              .masked_fill(future, -std::numeric_limits<double>::infinity())
                              .exp();
    const Tensor matches = c.matmul(b.transpose(2, 3)).unsqueeze(2);
    return (decays.unflatten(1, {shape_.groups, -1}) * matches).flatten(1, 2).matmul(fed);
  }

  // [chunks, heads, head_dim * state]: what each chunk has added to the state by its end.
  Tensor chunk_terms(const Tensor& fed, const Tensor& b, const Tensor& log_decay) const {
    const Tensor left = fed * sums_after(log_decay).exp().unsqueeze(3);
    return left.transpose(2, 3)
        .reshape({chunks_, shape_.groups, -1, kRows})
        .matmul(b)
        .reshape({chunks_, shape_.heads, -1});
  }

  // The state that enters each chunk. A term decays through the later terms of that state.
  Tensor carry(const Tensor& terms, const Tensor& log_decays) const {
    const Tensor& ancestry = plan_.ancestry;
    const Tensor shares = sums_after(ancestry * log_decays.t().unsqueeze(1)).exp() * ancestry;
    return shares.matmul(terms.transpose(0, 1)).transpose(0, 1);
  }

  Tensor from_states(const Tensor& entering, const Tensor& c, const Tensor& log_decay) const {
    const Tensor read_out =
        entering.reshape({chunks_, shape_.groups, -1, shape_.state}).matmul(c.transpose(2, 3));
    return read_out.reshape({chunks_, shape_.heads, shape_.head_dim, kRows}).transpose(2, 3) *
           sums_through(log_decay).exp().unsqueeze(3);
  }

  const MambaShape& shape_;
  const MambaWeights& weights_;
  const ScanPlan& plan_;
  int64_t chunks_;
};

}  // namespace

Tensor convolve_rows(const Tensor& x, const Weight& taps, const ScanPlan& plan) {
  return gather(convolve_chunks(x, taps, {}, plan).flatten(0, 1), plan.places);
}

Tensor chunked_scan(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
                    const ScanPlan& plan) {
  const at::NoTF32Guard exact;  // Sums of log decays are exponentiated.
  return Scan(shape, weights, plan).run(projected);
}

}  // namespace samestep::cuda
