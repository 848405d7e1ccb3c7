#include "model/vocabulary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "core/wire.h"
#include "ops/autograd.h"
#include "ops/buffers.h"
#include "parallel/collectives.h"

namespace samestep {
namespace {

using OfLogits = std::function<Tensor(const Tensor& logits)>;
// Takes one chunk's rows from a tensor.
using Chunk = std::function<Tensor(const Tensor& all)>;

// A filter needs whole rows of logits. So tensor ranks compute their own columns of every row, then
// trade them for every column of their own rows.
class Head {
 public:
  explicit Head(const Model& model) : model_(model), ranks_(model.mesh().tensor) {}

  Interval own_rows(int64_t rows) const {
    return Interval{0, rows}.block(ranks_.rank(), ranks_.size());
  }

  Tensor own_part(const Tensor& rows) const {
    const Interval own = own_rows(rows.size(0));
    return rows.slice(0, own.begin, own.end());
  }

  Tensor own_logits(const Tensor& hidden) const {
    const Architecture& architecture = model_.architecture();
    Tensor columns = model_.backend().linear(hidden, weight(), nullptr, {});
    if (architecture.logit_cap)
      columns = model_.backend().soft_cap(columns, *architecture.logit_cap);
    const int64_t ranks = ranks_.size();
    if (ranks == 1) return columns;
    // Padding makes every block the same size.
    const int64_t rows = ceil_div(hidden.size(0), ranks);
    const int64_t width = ceil_div(architecture.vocab, ranks);
    columns = at::constant_pad_nd(columns,
                                  {0, width - columns.size(1), 0, rows * ranks - hidden.size(0)});
    std::vector<Tensor> blocks =
        transpose_over(ranks_, columns.view({ranks, rows, width})).unbind();
    for (int64_t rank = 0; rank < ranks; ++rank) {
      blocks[rank] =
          blocks[rank].narrow(1, 0, Interval{0, architecture.vocab}.part(rank, ranks).size);
    }
    return at::cat(blocks, 1).narrow(0, 0, own_rows(hidden.size(0)).size);
  }

  // `more` makes further columns from this rank's rows of logits.
  Tensor score(const Tensor& hidden, const Tensor& targets, const SamplingFilter& filter,
               const OfLogits& more = {}) const {
    const Tensor logits = own_logits(hidden);
    const Tensor further = more ? more(logits) : Tensor();
    Tensor own = model_.backend().score(logits, own_part(targets), filter);
    if (more) own = at::cat({own, further}, 1);
    if (ranks_.size() == 1) return own;
    const int64_t missing = ceil_div(hidden.size(0), ranks_.size()) - own.size(0);
    return ranks_.gather(at::constant_pad_nd(own, {0, 0, 0, missing}))
        .flatten(0, 1)
        .narrow(0, 0, hidden.size(0));
  }

  // Every rank is given the same gradient, and uses that of its own rows.
  Tensor differentiate(const Tensor& hidden, const Tensor& targets, const SamplingFilter& filter,
                       const Tensor& gradient) const {
    const Backend& ops = model_.backend();
    if (ranks_.size() == 1 && !model_.architecture().logit_cap)
      return ops.differentiate_head(hidden, weight(), targets, filter, gradient);
    return differentiate_logits(ops, std::bind_front(&Head::own_logits, this), hidden,
                                own_part(targets), filter, own_part(gradient));
  }

  // The same, given the gradient of this rank's rows of logits.
  Tensor differentiate(const Tensor& hidden, const OfLogits& gradient_of) const {
    const c10::AutoGradMode gradients(true);
    const Tensor leaf = hidden.detach().requires_grad_();
    const Tensor logits = own_logits(leaf);
    backpropagate(logits, gradient_of(logits.detach()).to(logits.scalar_type()));
    return leaf.grad();
  }

 private:
  const Weight& weight() const { return model_.weight(model_.architecture().head); }

  const Model& model_;
  const RankGroup& ranks_;
};

using OfChunk = std::function<Tensor(const Tensor& hidden, const Chunk& part)>;
using GradientOfChunk =
    std::function<Tensor(const Tensor& hidden, const Chunk& part, const Tensor& dy)>;

// `width` columns for each row, computed and differentiated a chunk of rows at a time.
Tensor in_chunks(const Tensor& hidden, int64_t width, int64_t chunk, const OfChunk& score,
                 const GradientOfChunk& differentiate) {
  const auto for_each_chunk = [rows = hidden.size(0), chunk](const auto& run) {
    for (int64_t row = 0; row < rows; row += chunk) {
      run([=](const Tensor& all) { return all.slice(0, row, row + chunk); });
    }
  };
  const Tensor x = hidden.detach();
  Tensor scores = x.new_empty({x.size(0), width}, at::kFloat);
  for_each_chunk([&](const Chunk& part) {
    const c10::NoGradGuard no_gradients;
    part(scores).copy_(score(part(x), part));
  });
  if (!differentiate) return scores;
  return record(std::move(scores), {hidden}, [=](const Tensor& dy) {
    const Tensor dx = recycled_beside(x, x.sizes(), x.scalar_type());
    for_each_chunk(
        [&](const Chunk& part) { part(dx).copy_(differentiate(part(x), part, part(dy))); });
    return std::vector{dx};
  });
}

Tensor logprobs_of(const Tensor& logits, double temperature) {
  return logits.to(at::kFloat).div(temperature).log_softmax(1);
}

Tensor negative_entropy(const Tensor& logprobs) {
  return logprobs.exp().mul_(logprobs).sum(1, true);
}

// Of the logits, given that of the last columns of score_with_ids.
Tensor gradient_with_ids(const Tensor& logits, const Tensor& ids, const Tensor& dy,
                         double temperature) {
  const Tensor of_ids = dy.narrow(1, 2, ids.size(1));
  const Tensor of_entropy = dy.narrow(1, 2 + ids.size(1), 1);
  const Tensor logprobs = logprobs_of(logits, temperature);
  const Tensor probabilities = logprobs.exp();
  const Tensor mean = probabilities.mul(logprobs).sum(1, true);
  const Tensor gradient =
      logprobs.sub_(mean).mul_(of_entropy).sub_(of_ids.sum(1, true)).mul_(probabilities);
  return gradient.scatter_(1, ids, gradient.gather(1, ids).add(of_ids)).div_(temperature);
}

}  // namespace

Tensor embed(const Model& model, ParameterId id, const Tensor& ids) {
  const Weight& table = model.weight(id);
  if (model.mesh().tensor.size() == 1) return model.backend().embed(ids, table);
  const Interval own = model.shard().slices[id].boxes[0].rows;
  const Tensor elsewhere = (ids < own.begin) | (ids >= own.end());
  const Tensor rows = model.backend().embed((ids - own.begin).masked_fill(elsewhere, 0), table);
  return rows.masked_fill(elsewhere.unsqueeze(1), 0);
}

Tensor score_targets(const Model& model, const Tensor& hidden, const Tensor& targets,
                     const ScoringOptions& options) {
  return in_chunks(
      hidden, 2, options.chunk_size,
      [&](const Tensor& x, const Chunk& part) {
        return Head(model).score(x, part(targets), options.filter);
      },
      [head = Head(model), targets, filter = options.filter](const Tensor& x, const Chunk& part,
                                                             const Tensor& dy) {
        return head.differentiate(x, part(targets), filter, dy);
      });
}

Tensor score_with_entropy(const Model& model, const Tensor& hidden, const Tensor& targets,
                          const ScoringOptions& options) {
  const Head head(model);
  const SamplingFilter filter = options.filter;
  const auto score = [&](const Tensor& x, const Chunk& part) {
    return head.score(x, part(targets), filter, [&](const Tensor& logits) {
      return negative_entropy(logprobs_of(logits, filter.temperature));
    });
  };
  const auto differentiate = [=, &ops = model.backend()](const Tensor& x, const Chunk& part,
                                                         const Tensor& all_dy) {
    const Tensor dy = head.own_part(all_dy);
    return head.differentiate(x, [&](const Tensor& logits) {
      const Tensor no_ids = targets.new_empty({dy.size(0), 0});
      const Tensor of_entropy = gradient_with_ids(logits, no_ids, dy, filter.temperature);
      const Tensor of_targets = logits.variable_data();
      ops.differentiate_score(of_targets, head.own_part(part(targets)), filter,
                              dy.narrow(1, 0, 2).contiguous());
      return of_entropy.add_(of_targets);
    });
  };
  return in_chunks(hidden, 3, options.chunk_size, score, differentiate);
}

Tensor score_with_ids(const Model& model, const Tensor& hidden, const Tensor& targets,
                      const Tensor& ids, const ScoringOptions& options) {
  const Head head(model);
  const double temperature = options.filter.temperature;
  const auto score = [&](const Tensor& x, const Chunk& part) {
    return head.score(x, part(targets), options.filter, [&](const Tensor& logits) {
      const Tensor logprobs = logprobs_of(logits, temperature);
      return at::cat({logprobs.gather(1, head.own_part(part(ids))), negative_entropy(logprobs)}, 1);
    });
  };
  const auto differentiate = [=](const Tensor& x, const Chunk& part, const Tensor& dy) {
    return head.differentiate(x, [&](const Tensor& logits) {
      return gradient_with_ids(logits, head.own_part(part(ids)), head.own_part(dy), temperature);
    });
  };
  return in_chunks(hidden, 3 + ids.size(1), options.chunk_size, score, differentiate);
}

// An id is exact as a float, up to 2^24.
Tensor score_with_top(const Model& model, const Tensor& hidden, const Tensor& targets, int64_t k,
                      int64_t vocab, const ScoringOptions& options) {
  const auto top_of = [&](const Tensor& logits) {
    const auto [logprobs, ids] =
        logprobs_of(logits, options.filter.temperature).narrow(1, 0, vocab).topk(k, 1);
    return at::cat({logprobs, ids.to(at::kFloat)}, 1);
  };
  const auto score = [&](const Tensor& x, const Chunk& part) {
    return Head(model).score(x, part(targets), options.filter, top_of);
  };
  return in_chunks(hidden, 2 + 2 * k, options.chunk_size, score, {});
}

// Tensor ranks pad their columns, trade them and join them.
double logits_cost(const OpCosts& ops, const Architecture& model, const Layout& layout,
                   bool in_backward, bool has_top) {
  const double capped = !model.logit_cap ? 0 : in_backward ? 2 : 1;
  const double logprobs = !has_top ? 0 : in_backward ? 3 : 2;
  return (layout.tensor > 1 ? 3 : 1) + capped + logprobs + (in_backward ? ops.rounded_copy() : 0);
}

int64_t own_logit_rows(const Model& model, int64_t rows) { return Head(model).own_rows(rows).size; }

std::vector<Draw> own_draws(const Model& model, int64_t rows, std::span<const Draw> draws) {
  const Interval held = Head(model).own_rows(rows);
  std::vector<Draw> own;
  for (const Draw& draw : draws) {
    if (held.contains(draw.row)) own.push_back({draw.row - held.begin, draw.filter, draw.uniform});
  }
  return own;
}

Tensor own_logits(const Model& model, const Tensor& hidden) {
  return Head(model).own_logits(hidden);
}

std::vector<DrawnToken> join_drawn(const Model& model, std::vector<DrawnToken> own) {
  const RankGroup& ranks = model.mesh().tensor;
  if (ranks.size() == 1) return own;
  const std::vector<std::string> copies(ranks.size(), to_wire(own));
  std::vector<DrawnToken> drawn;
  for (std::string_view bytes : ranks.exchange(copies)) {
    std::ranges::copy(from_wire<std::vector<DrawnToken>>(bytes), std::back_inserter(drawn));
  }
  return drawn;
}

}  // namespace samestep
