#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "ops/cuda/chunked_scan.h"

namespace samestep::cuda {
namespace {

using Indices = std::vector<int64_t>;

// All that a sequence's next row depends on.
struct Past {
  Indices window;
  Indices terms;
};

struct Chunks {
  void add(Interval run, Past& past) {
    for (int64_t first = run.begin; first < run.end(); first += ScanPlan::kChunkRows) {
      add_chunk({first, std::min(ScanPlan::kChunkRows, run.end() - first)}, past);
    }
  }

  void add_chunk(Interval real, Past& past) {
    const int64_t start = std::ssize(inputs);
    inputs.insert(inputs.end(), past.window.begin(), past.window.end());
    for (int64_t i = 0; i < ScanPlan::kChunkRows; ++i) {
      const int64_t row = real.begin + std::min(i, real.size - 1);
      if (i < real.size) places.push_back(std::ssize(chunk_rows));
      inputs.push_back(row);
      chunk_rows.push_back(row);
      is_padding.push_back(i < real.size ? 0 : 1);
    }
    std::copy_n(inputs.begin() + start + real.size, past.window.size(), past.window.begin());
    entering.push_back(past.terms);
    past.terms.push_back(terms++);
  }

  int64_t terms = 0;
  Indices inputs = {};
  Indices chunk_rows = {};
  Indices is_padding = {};
  Indices places = {};
  std::vector<Indices> entering = {};
};

Tensor as_matrix(const std::vector<Indices>& ones, int64_t columns) {
  Tensor matrix = at::zeros({std::ssize(ones), columns}, at::kFloat);
  float* row = matrix.data_ptr<float>();
  for (const Indices& set : ones) {
    for (const int64_t column : set) row[column] = 1;
    row += columns;
  }
  return matrix;
}

}  // namespace

ScanPlan::ScanPlan(const RecurrentLayout& layout, int64_t taps, const Upload& upload) {
  const int64_t row_of_zeros = layout.back().end_row();
  Chunks chunks;
  for (const SequenceTree& tree : layout) {
    Past trunk{Indices(taps - 1, row_of_zeros), {}};
    Interval run{tree.row, tree.trunk_rows};
    chunks.add(run, trunk);
    for (const int64_t size : tree.branch_rows) {
      Past branch = trunk;
      run = {run.end(), size};
      chunks.add(run, branch);
    }
  }
  inputs = upload(at::tensor(chunks.inputs).view({chunks.terms, -1}));
  chunk_rows = upload(at::tensor(chunks.chunk_rows).view({chunks.terms, -1}));
  is_padding = upload(at::tensor(chunks.is_padding).view({chunks.terms, -1}).to(at::kBool));
  places = upload(at::tensor(chunks.places));
  ancestry = upload(as_matrix(chunks.entering, chunks.terms));
}

}  // namespace samestep::cuda
