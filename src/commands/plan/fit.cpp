#include "commands/plan/fit.h"

#include <algorithm>
#include <iomanip>
#include <vector>

#include "core/error.h"

namespace samestep {
namespace {

// About what a process has resident once torch and a tokenizer are loaded. Rank 0 may have far
// more, of its data or of a notebook's.
constexpr int64_t kFollowerRuntimeBytes = 700 << 20;

int64_t sharers(const Job& job) { return job.on_cpu() ? job.ranks_on_host : 1; }

// The most that the ranks which share one memory take together.
int64_t fullest(const Job& job, const ClusterMemory& cluster, int64_t RankMemory::* bytes) {
  const Place trainers = job.trainer();
  std::vector<int64_t> sums(ceil_div(job.ranks, sharers(job)));
  const int64_t only_on_first =
      job.on_cpu() ? std::max<int64_t>(job.facts.runtime_bytes - kFollowerRuntimeBytes, 0) : 0;
  for (int64_t rank = 0; rank < job.ranks; ++rank) {
    const RankMemory& own =
        rank < trainers.ranks ? cluster.stages[trainers.of(rank).stage()] : *cluster.sampler;
    sums[rank / sharers(job)] += own.*bytes - (rank > 0 ? only_on_first : 0);
  }
  return std::ranges::max(sums);
}

std::string in_gib(int64_t bytes) {
  return concat(std::fixed, std::setprecision(bytes < int64_t{10} << 30 ? 2 : 1),
                static_cast<double>(bytes) / (1 << 30), " GiB");
}

}  // namespace

Needs needs_of(const Job& job, const ClusterState& state) {
  const ClusterMemory even = predict_memory(job, state, Spread::kEven);
  const int64_t least = fullest(job, even, &RankMemory::least_bytes);
  const int64_t longest = fullest(job, even, &RankMemory::needed_bytes);
  const ParallelConfig& parallel = job.config.parallel;
  const int64_t group = std::max(parallel.trainer.expert, parallel.sampler.expert);
  if (group == 1) return {least, longest, longest};
  const ClusterMemory skewed = predict_memory(job, state, Spread::kSkewed);
  const int64_t extra = fullest(job, skewed, &RankMemory::needed_bytes) - longest;
  return {least, longest, longest + extra * ceil_div(sharers(job), group) / sharers(job)};
}

int64_t available_bytes(const Job& job) { return *job.facts.memory_bytes_per_rank * sharers(job); }

Fit judge(const Job& job, const Needs& needs) {
  if (!job.facts.memory_bytes_per_rank) return Fit::kUnknown;
  const int64_t available = available_bytes(job);
  if (needs.least > available) return Fit::kNo;
  if (needs.longest > available) return Fit::kNotAtLongest;
  return needs.skewed > available ? Fit::kNotIfSkewed : Fit::kFits;
}

bool fall_back_to_hybrid_ep(Job& job, const ClusterState& state) {
  const auto fit_of = [&](const Job& each) { return judge(each, needs_of(each, state)); };
  if (!job.config.parallel.dispatch.is_open || fit_of(job) == Fit::kFits) return false;
  Job other = job;
  other.config.parallel.dispatch.kind = other.asked.dispatch.kind = DispatcherKind::kHybridEp;
  if (fit_of(other) != Fit::kFits) return false;
  job = std::move(other);
  return true;
}

std::string describe(const Job& job, const Needs& needs) {
  const std::string who = sharers(job) > 1 ? concat("a host's ", sharers(job), " ranks need ")
                                           : std::string("a rank needs ");
  const std::string skew =
      needs.skewed > needs.longest
          ? concat(", or ", in_gib(needs.skewed), " if routers send every token to one rank")
          : "";
  const std::string need = concat("at the longest lengths ", who, in_gib(needs.longest), skew);
  const Fit verdict = judge(job, needs);
  if (verdict == Fit::kUnknown) return concat("The memory is not known, but ", need, ".");
  const std::string there = concat("in ", in_gib(available_bytes(job)), ": ");
  if (verdict == Fit::kFits) return concat("It fits ", there, need, ".");
  if (verdict == Fit::kNotIfSkewed) return concat("It may not stay ", there, need, ".");
  return concat("It will not fit ", there, need, ". However short the samples, it takes ",
                in_gib(needs.least), ".");
}

}  // namespace samestep
