#include "commands/tune.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <set>

#include "core/memory.h"
#include "core/timer.h"
#include "model/files/model_folder.h"
#include "moe/expert_trial.h"
#include "moe/tile_search.h"
#include "ops/backends.h"
#include "ops/tuning/config_writer.h"

namespace samestep {
namespace {

ExpertShape shape_on_one_rank(const Architecture& model, WeightFormat format,
                              const TuneOptions& options) {
  if (model.routed_layers() == 0) {
    throw InputError(options.model_folder.string(),
                     " is a model without experts, so there is nothing to tune");
  }
  ExpertShape shape = model.experts;
  const bool by_expert = options.enable_expert_parallel;
  int64_t& cut = by_expert ? shape.experts : shape.width;
  if (options.tp_size < 1 || cut % options.tp_size != 0) {
    throw InputError("--tp-size ", options.tp_size, " must divide the ",
                     by_expert ? "number of experts, " : "experts' width, ", cut);
  }
  cut /= options.tp_size;
  const int64_t block = scale_block(format).inputs;
  if (is_quantised(format) && shape.width != model.experts.width && shape.width % block != 0) {
    throw InputError("--tp-size ", options.tp_size, " leaves experts ", shape.width,
                     " wide, which ", "cuts through the weights' blocks of ", block,
                     ". Add --enable-expert-parallel");
  }
  shape.routing.top_k = std::min(shape.routing.top_k, shape.experts);
  return shape;
}

std::set<int64_t> batch_sizes_of(const TuneOptions& options) {
  constexpr int64_t kMostTokens = 1 << 20;
  if (options.batch_sizes.empty()) {
    return {1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096};
  }
  for (const int64_t tokens : options.batch_sizes) {
    if (tokens >= 1 && tokens <= kMostTokens) continue;
    throw InputError("--batch-size must be from 1 to ", kMostTokens, ", not ", tokens);
  }
  return {options.batch_sizes.begin(), options.batch_sizes.end()};
}

void check_memory(const Backend& ops, const ExpertShape& shape, WeightFormat format,
                  int64_t tokens) {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double weights = real(shape.experts * (first_projections(shape.activation) + 1)) *
                         real(shape.hidden * shape.width) *
                         real(static_cast<int64_t>(c10::elementSize(stored_type(format))));
  const double rows =
      real(tokens * (shape.routing.top_k + 3)) * real(shape.hidden + 3 * shape.width);
  const double bytes = weights + rows * sizeof(float);
  if (bytes < 0.8 * real(ops.free_device_memory().value_or(usable_memory_bytes()))) return;
  throw InputError("One layer of these experts needs ", std::ceil(bytes / 1e9), " GB at ", tokens,
                   " tokens, which this machine lacks. Raise --tp-size or lower --batch-size");
}

// Large batches take longer to time, and get more of the budget.
double claim_of(int64_t tokens) { return std::pow(static_cast<double>(tokens + 32), 0.75); }

class Tuner {
 public:
  Tuner(const Backend& ops, const ExpertShape& shape, WeightFormat format,
        const TuneOptions& options, const Heartbeat& heartbeat)
      : ops_(ops),
        shape_(shape),
        options_(options),
        heartbeat_(heartbeat),
        weights_(random_experts(ops, shape, format, options.seed)) {}

  // Leaves out the batch sizes that it had no time for.
  TileTable run(const std::set<int64_t>& batch_sizes, const Notify& say) {
    double claims = 0;
    for (const int64_t tokens : batch_sizes) claims += claim_of(tokens);
    say(" tokens  default ms  tuned ms  speed-up  tried  kept");
    TileTable table;
    for (const int64_t tokens : batch_sizes) {
      const double share = (options_.time_budget - watch_.seconds()) * claim_of(tokens) / claims;
      claims -= claim_of(tokens);
      std::ostringstream line;
      line << std::fixed << std::setw(7) << tokens;
      if (const auto tiles = tune_batch(tokens, share, line)) table.push_back({tokens, *tiles});
      say(line.str());
    }
    return table;
  }

 private:
  std::optional<ExpertTiles> tune_batch(int64_t tokens, double share, std::ostream& line) {
    const ExpertTiles standard = ops_.default_tiles(shape_, weights_.up.format, tokens);
    const double deadline = watch_.seconds() + share;
    // No batch costs more for each token than a smaller one.
    const bool may_fit = share > 0 && seconds_per_token_ * static_cast<double>(tokens) < 2 * share;
    if (!may_fit) return untimed(line);
    const ExpertTrial trial(ops_, shape_, weights_, tokens, standard, options_.seed);
    seconds_per_token_ = trial.cost() / static_cast<double>(tokens * trial.batches());
    const int64_t pairs =
        std::clamp<int64_t>(std::llround(share / trial.cost() / 6), kFewestPairs, 40);
    // The comparison's timings, and those of one more candidate.
    const double reserve = static_cast<double>(2 * pairs + 3) * trial.cost();
    const auto has_time = [&] { return watch_.seconds() + reserve < deadline; };
    if (!has_time()) return untimed(line);

    const auto time = [&](const ExpertTiles& tiles) {
      heartbeat_(std::llround(1e3 * watch_.seconds()), std::llround(1e3 * options_.time_budget));
      return trial.seconds(tiles);
    };
    const int64_t widest = std::max(shape_.hidden, shape_.width);
    const std::vector<ExpertTiles> listed = ops_.tile_candidates(shape_, weights_.up.format);
    const auto [best, candidates] =
        listed.empty() ? search_tiles(time, standard,
                                      {trial.most_rows_of_an_expert(), widest, widest}, has_time)
                       : search_among(time, standard, listed, has_time);
    const Comparison result = compare_tiles(time, standard, best, pairs);
    line << std::setprecision(3) << std::setw(12) << 1e3 * result.default_seconds << std::setw(10)
         << 1e3 * result.tuned_seconds << std::setprecision(2) << std::setw(9)
         << result.default_seconds / result.tuned_seconds << "x" << std::setw(7) << candidates
         << "  " << (result.is_gain ? describe(best) : "default: any gain is noise");
    return result.is_gain ? best : standard;
  }

  static std::nullopt_t untimed(std::ostream& line) {
    line << std::setw(12) << "-" << std::setw(10) << "-" << std::setw(10) << "-" << std::setw(7)
         << 0 << "  as before: no time to search. Raise --time-budget";
    return std::nullopt;
  }

  static std::string describe(const ExpertTiles& tiles) {
    return concat("M=", tiles.rows, " N=", tiles.columns, " K=", tiles.depth,
                  " group=", tiles.group, " stages=", tiles.stages);
  }

  Stopwatch watch_;
  const Backend& ops_;
  ExpertShape shape_;
  const TuneOptions& options_;
  const Heartbeat& heartbeat_;
  ExpertWeights weights_;
  double seconds_per_token_ = 0;
};

}  // namespace

void tune(const TuneOptions& options, const Notify& say, const Heartbeat& heartbeat) {
  if (!(options.time_budget >= 0 && options.time_budget < 1e9)) {
    throw InputError("--time-budget must be a number of seconds, not ", options.time_budget);
  }
  const Architecture model = architecture_without_weights(options.model_folder);
  const WeightFormat format =
      options.dtype.value_or(model.table.quantisation.value_or(WeightFormat::kBfloat16));
  const ExpertShape shape = shape_on_one_rank(model, format, options);
  const std::set<int64_t> batch_sizes = batch_sizes_of(options);
  const auto ops = backend_on(options.device, precision_of(format));
  check_memory(*ops, shape, format, *batch_sizes.rbegin());
  if (ops->name() == "portable") {
    throw InputError("The portable kernels have no tiles to tune. Unset SAMESTEP_KERNELS");
  }
  const ConfigName name = ConfigName::of(shape.experts, shape.width, format, ops->device_name());
  const ConfigWriter writer(name, options.save_dir);

  TileTable defaults;
  for (const int64_t tokens : batch_sizes)
    defaults.push_back({tokens, ops->default_tiles(shape, format, tokens)});
  if (options.time_budget == 0) return writer.save(defaults, {}, say);
  say(concat("Tuning ", name.file_name(), " on ", ops->name(), " kernels, for at most ",
             options.time_budget, " s"));
  if (is_quantised(format))
    say("Training widens 8-bit weights, and wants --dtype bfloat16 instead");
  writer.save(Tuner(*ops, shape, format, options, heartbeat).run(batch_sizes, say), defaults, say);
}

}  // namespace samestep
