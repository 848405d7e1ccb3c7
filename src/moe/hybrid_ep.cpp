#include "moe/hybrid_ep.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <map>

#include "ops/autograd.h"
#include "ops/buffers.h"

namespace samestep {
namespace {

// With fewer rows for each expert, reading the weights twice costs more than the overlap gains.
constexpr int64_t kRowsToRunAhead = 64;

// The largest nodes within `share`, of the tree that halves `node`. There is only one if the ranks
// are a power of two.
std::vector<Interval> subtrees(Interval node, Interval share) {
  const Interval common = node.overlap(share);
  if (common.size == 0) return {};
  if (common == node) return {node};
  std::vector<Interval> nodes = subtrees(node.part(0, 2), share);
  std::ranges::copy(subtrees(node.part(1, 2), share), std::back_inserter(nodes));
  return nodes;
}

// Overwrites the sums that are known.
Tensor sum_of(Interval node, const std::map<Interval, Tensor>& known) {
  if (const auto found = known.find(node); found != known.end()) return found->second;
  return sum_of(node.part(0, 2), known).add_(sum_of(node.part(1, 2), known));
}

Routes routes_in(const Tensor& map) {
  const Tensor rows = map.flatten(0, -3);
  return {rows.detach().select(1, 1).to(at::kLong), rows.select(1, 0).contiguous()};
}

// Writes `part` over rows of `whole` that are zero and depend on nothing.
Tensor with_rows(const Tensor& whole, int64_t first, const Tensor& part) {
  const int64_t rows = part.size(0);
  Tensor values = whole.variable_data();
  values.narrow(0, first, rows).copy_(part.detach());
  return record(std::move(values), {whole, part},
                [=](const Tensor& dy) { return std::vector{dy, dy.narrow(0, first, rows)}; });
}

// Each stage starts on a chunk when the one before has started on the next, so that one chunk's
// rows travel while another's experts run. start(stage, chunk, input) returns what waits for it.
template <class Start>
std::vector<Tensor> run_in_stages(int64_t stages, int64_t chunks, const Start& start) {
  std::vector<std::function<std::vector<Tensor>()>> pending(chunks);
  std::vector<Tensor> results;
  for (int64_t tick = 0; tick < chunks + stages; ++tick) {
    for (int64_t chunk = std::min(tick, chunks - 1); chunk >= std::max<int64_t>(tick - stages, 0);
         --chunk) {
      const auto wait = std::exchange(pending[chunk], nullptr);
      const std::vector<Tensor> input = wait ? wait() : std::vector<Tensor>();
      if (tick - chunk == stages) {
        results.push_back(input[0]);
      } else {
        pending[chunk] = start(tick - chunk, chunk, input);
      }
    }
  }
  return results;
}

}  // namespace

HybridEp::HybridEp(const Mesh& mesh, std::shared_ptr<const Backend> ops, const ExpertShape& shape,
                   int64_t chunk_tokens)
    : Dispatcher(mesh, std::move(ops), shape), chunk_tokens_(chunk_tokens) {
  const Hop rail{mesh.rail, true, {0, shape.experts}};
  if (mesh.rail.size() > 1) hops_.push_back(rail);
  if (mesh.domain.size() > 1) hops_.push_back({mesh.domain, false, rail.share(mesh.rail.rank())});
}

int64_t HybridEp::agree_on_rows(int64_t own) const {
  return std::ranges::max(mesh_.experts.gather(own));
}

void HybridEp::count(const Hop& hop, const Tensor& rows, int64_t rows_to_each) {
  const int64_t ranks = hop.group.size();
  count_rows(hop.group, hop.leaves_domain ? 1 : ranks, Counts(ranks, rows_to_each), rows);
}

// [ranks of a domain, domains, tokens, 2, top_k]: every rank's weights and ids, in the order in
// which their rows arrive. Padding has no route.
HybridEp::Pending HybridEp::start_map(const RoutedTokens& layer) {
  const Tensor routes =
      at::constant_pad_nd(at::stack({layer.routes.weights, layer.routes.ids.to(at::kFloat)}, 1),
                          {0, 0, 0, 0, 0, layer.padded_rows - layer.x.size(0)}, -1);
  const auto bytes = static_cast<int64_t>(routes.nbytes());
  count_routing_data(bytes);
  const Tensor all =
      recycled_beside(routes, {mesh_.experts.size(), layer.padded_rows, 2, routes.size(2)});
  auto backward = [this, bytes](const Tensor& dy) {
    count_routing_data(bytes);
    return std::vector{mesh_.experts.reduce_scatter(dy)};
  };
  return [=, this, wait = mesh_.experts.start_gather(routes.detach(), all)] {
    wait();
    const Tensor map = record(all, {routes}, backward);
    return Sums{map.unflatten(0, {mesh_.rail.size(), mesh_.domain.size()}).transpose(0, 1)};
  };
}

HybridEp::Sums HybridEp::run_held(const RoutedTokens& layer, const Tensor& rows,
                                  const Routes& routes) const {
  const Interval held = hops_.back().share(hops_.back().group.rank());
  Sums sums;
  for (const Interval node : subtrees({0, shape_.experts}, held)) {
    const Tensor ids = node == held ? routes.ids
                                    : routes.ids.masked_fill(routes.ids.lt(node.begin), -1)
                                          .masked_fill_(routes.ids.ge(node.end()), -1);
    sums.push_back(layer.run_experts(rows, {ids, routes.weights}));
  }
  return sums;
}

HybridEp::Pending HybridEp::start_dispatch(const Hop& hop, const Tensor& rows,
                                           at::ScalarType wire) {
  const Tensor leaving = recycled_as(rows, wire);
  const Tensor all = recycled_beside(rows, {hop.group.size() * rows.size(0), rows.size(1)}, wire);
  count(hop, leaving, rows.size(0));
  auto backward = [this, &hop](const Tensor& dy) {
    const Tensor blocks = dy.unflatten(0, {hop.group.size(), dy.size(0) / hop.group.size()});
    Tensor sum = hop.group.reduce_scatter(blocks);
    count(hop, sum, sum.size(0));
    return std::vector{sum};
  };
  return [=, this, wait = hop.group.start_gather(leaving, all)] {
    wait();
    // Autograd would round a gradient to its value's type, which a CPU's must not be.
    const at::ScalarType type = wire == at::kFloat ? wire : ops_->activation_type();
    return Sums{record(recycled_as(all, type), {rows}, backward)};
  };
}

HybridEp::Pending HybridEp::start_combine(const Hop& hop, const Sums& sums) {
  const Interval root{0, shape_.experts};
  const int64_t ranks = hop.group.size();
  const int64_t rows = sums[0].size(0) / ranks;
  Sums by_peer;
  for (const Tensor& sum : sums) by_peer.push_back(sum.detach().unflatten(0, {ranks, rows}));
  const Tensor leaving = (sums.size() == 1 ? by_peer[0] : at::cat(by_peer, 1)).flatten(0, 1);
  std::vector<Interval> nodes;
  Counts received;
  for (int64_t peer = 0; peer < ranks; ++peer) {
    const std::vector<Interval> own = subtrees(root, hop.share(peer));
    nodes.insert(nodes.end(), own.begin(), own.end());
    received.push_back(std::ssize(own) * rows);
  }
  const Tensor terms = recycled_beside(leaving, {total(received), leaving.size(1)});
  const Counts sent(ranks, received[hop.group.rank()]);
  count(hop, leaving, sent[0]);
  note_buffers(static_cast<int64_t>(leaving.nbytes() + terms.nbytes()));
  return [=, this, &hop, wait = hop.group.start_exchange(leaving, sent, terms, received)] {
    wait();
    std::map<Interval, Tensor> known;
    for (int64_t i = 0; i < std::ssize(nodes); ++i)
      known[nodes[i]] = terms.narrow(0, i * rows, rows);
    Sums results;
    for (const Interval node : subtrees(root, hop.scope)) results.push_back(sum_of(node, known));
    // They all end in one sum, and so have one gradient, which the first carries for the others.
    const Tensor first = recycled_beside(terms, results[0].sizes()).copy_(results[0]);
    results[0] = record(first, sums, [this, &hop, inputs = sums.size()](const Tensor& dy) {
      count(hop, dy, dy.size(0));
      return Sums(inputs, hop.group.gather(dy).flatten(0, 1));
    });
    return results;
  };
}

Tensor HybridEp::run(const RoutedTokens& layer) {
  const int64_t tokens = layer.padded_rows;
  const int64_t own_tokens = layer.x.size(0);
  const int64_t chunks = std::max<int64_t>(ceil_div(tokens, chunk_tokens_), 1);
  const int64_t hops = std::ssize(hops_);
  const int64_t own_first_row =
      (mesh_.domain.rank() * mesh_.rail.size() + mesh_.rail.rank()) * tokens;
  const Pending arriving_map = start_map(layer);
  Tensor map;
  const Tensor x =
      own_tokens == tokens ? layer.x : at::constant_pad_nd(layer.x, {0, 0, 0, tokens - own_tokens});
  // A lone chunk has no other to overlap with, so this rank's own tokens run while it travels.
  const bool runs_ahead =
      chunks == 1 && own_tokens * shape_.routing.top_k >= kRowsToRunAhead * shape_.experts;
  Sums ahead;
  const auto run_arrivals = [&](const Tensor& rows, Interval chunk) {
    if (!map.defined()) map = arriving_map()[0];
    const Routes routes = routes_in(map.narrow(2, chunk.begin, chunk.size));
    if (runs_ahead) routes.ids.narrow(0, own_first_row, own_tokens).fill_(-1);
    Sums sums = run_held(layer, rows, routes);
    for (size_t i = 0; i < ahead.size(); ++i) sums[i] = with_rows(sums[i], own_first_row, ahead[i]);
    return sums;
  };
  const auto start = [&](int64_t stage, int64_t index, const Sums& input) {
    const Interval chunk = Interval{0, tokens}.part(index, chunks);
    if (stage >= hops) {
      return start_combine(hops_[2 * hops - 1 - stage],
                           stage == hops ? run_arrivals(input[0], chunk) : input);
    }
    const Tensor rows = stage > 0 ? input[0] : x.narrow(0, chunk.begin, chunk.size);
    Pending pending = start_dispatch(hops_[stage], rows, layer.input_type());
    if (stage == 0 && runs_ahead) ahead = run_held(layer, layer.x, layer.routes);
    return pending;
  };
  const std::vector<Tensor> sums = run_in_stages(2 * hops, chunks, start);
  return (chunks == 1 ? sums[0] : at::cat(sums)).narrow(0, 0, own_tokens);
}

}  // namespace samestep
