#include "commands/plan/shares.h"

#include <algorithm>
#include <set>

#include "model/quantisation.h"
#include "train/optimizer.h"

namespace samestep {
namespace {

constexpr int64_t kFloat = sizeof(float);

const Parameter& parameter_of(const Job& job, ParameterId id) {
  return job.model->table.parameters[id];
}

template <class Bytes>
int64_t sum_over_parameters(const Job& job, const Bytes& bytes_of) {
  int64_t sum = 0;
  for (ParameterId id = 0; id < job.model->table.parameters.size(); ++id) sum += bytes_of(id);
  return sum;
}

template <class Bytes>
int64_t most_of_any_parameter(const Job& job, const Bytes& bytes_of) {
  int64_t most = 0;
  for (ParameterId id = 0; id < job.model->table.parameters.size(); ++id) {
    most = std::max<int64_t>(most, bytes_of(id));
  }
  return most;
}

// By parameter, for the sampler.
std::vector<std::optional<WeightFormat>> formats_of(const Job& job) {
  const QuantisationConfig& config = job.config.generation.quantisation;
  if (config.format) return quantised_formats(*job.model, config);
  return std::vector<std::optional<WeightFormat>>(job.model->table.parameters.size());
}

int64_t weight_bytes(const Job& job, const RankState& rank, ParameterId id,
                     std::optional<WeightFormat> format = {}) {
  return bytes_of_weight(parameter_of(job, id), rank.shard.slices[id], job.config.precision,
                         format);
}

int64_t largest_stored_tensor(const Parameter& parameter) {
  return parameter.box_of({0, std::ranges::max(parameter.parts, {}, &StoredTensor::rows).rows})
      .values();
}

bool is_sharded(const RankState& rank, ParameterId id) {
  return rank.place.layout.shard_weights && rank.parameters[id].is_shared();
}

template <class Bytes>
int64_t most_of_any_unit(const RankState& rank, const Bytes& bytes_of) {
  int64_t most = 0;
  for (const std::vector<ParameterId>& unit : rank.shard.units) {
    int64_t sum = 0;
    for (const ParameterId id : unit) sum += bytes_of(id);
    most = std::max(most, sum);
  }
  return most;
}

bool is_split(const Job& job, const RankState& trainer, ParameterId id) {
  return trainer.parameters[id].holders == 1 &&
         can_split_master(parameter_of(job, id), trainer.shard.slices[id],
                          job.config.learner.optimizer, job.config.precision);
}

// A split master is joined, or its weight widened, on its way in or out.
int64_t joined_bytes(const Job& job, const RankState& trainer) {
  return most_of_any_parameter(job, [&](ParameterId id) {
    return is_split(job, trainer, id) ? kFloat * trainer.parameters[id].owned : 0;
  });
}

// A Redistribution gathers small parameters into buckets. `cost` gives one's values and its bytes.
template <class Cost>
int64_t fullest_bucket(const Job& job, const Cost& cost) {
  int64_t values = 0;
  int64_t bytes = 0;
  return most_of_any_parameter(job, [&](ParameterId id) {
    const auto [more_values, more_bytes] = cost(id);
    if (!Redistribution::fits_bucket(values, more_values)) values = bytes = 0;
    values += more_values;
    return bytes += more_bytes;
  });
}

// `target` is null on a rank that only sends, and `source` on one that only receives.
int64_t redistribution_bytes(const Job& job, const RankState* source, const RankState* target,
                             const RankState& receivers) {
  return fullest_bucket(job, [&](ParameterId id) {
    const ParameterShare& to = receivers.parameters[id];
    if (parameter_of(job, id).frozen) return std::pair<int64_t, int64_t>();
    const int64_t wire = value_bytes(job, id);
    const bool moves = source != target || to.leaves_domain();
    const int64_t placed = moves && target != nullptr ? to.share : 0;
    const int64_t sent =
        moves && source != nullptr ? source->parameters[id].owned * to.holders / to.sharers : 0;
    const bool gathers = target != nullptr && to.is_shared() && !is_sharded(receivers, id);
    const int64_t gathered = gathers ? to.held * (kFloat + wire) + to.share * wire : 0;
    return std::pair(to.share, placed * kFloat + std::max((sent + placed) * wire, gathered));
  });
}

}  // namespace

RankState::RankState(const Architecture& model, const Place& place)
    : place(place), shard(model, place), parameters(shard.slices.size()) {
  const Layout& layout = place.layout;
  std::vector<Shard> before;  // The rest of its tensor group, nearest first.
  for (int64_t i = 1; i < layout.tensor; ++i) before.emplace_back(model, place.of(place.rank - i));
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const Parameter& parameter = model.table.parameters[id];
    const Slice& slice = shard.slices[id];
    if (!slice.is_held()) continue;
    // The same values recur every `near` ranks.
    const bool is_spread = parameter.role != Role::kConvolution && slice.shape[0] < parameter.stack;
    const int64_t near = is_spread ? layout.expert_tensor : layout.tensor;
    const int64_t repeats = place.stage_ranks() / near / (is_spread ? layout.expert : 1) *
                            (model.spans_stages(id, layout) ? 2 : 1);
    for (size_t i = 0; i < slice.boxes.size(); ++i) {
      const Box& box = slice.boxes[i];
      const auto holds = [&](const Shard& other) { return other.slices[id].boxes[i] == box; };
      const int64_t holders =
          repeats * (1 + std::count_if(before.begin(), before.begin() + near - 1, holds));
      parameters[id].held += box.values();
      parameters[id].sharers = sharers_of(parameter, place).size;
      parameters[id].share += ceil_div(box.rows.size, parameters[id].sharers) * box.columns.size;
      if (parameter.frozen) continue;
      parameters[id].owned += ceil_div(box.rows.size, holders) * box.columns.size;
      parameters[id].holders = std::max(parameters[id].holders, holders);
    }
  }
}

ClusterState::ClusterState(const Job& job) : sampler(*job.model, job.sampler()) {
  for (int64_t stage = 0; stage < job.config.parallel.trainer.pipeline; ++stage) {
    stages.emplace_back(*job.model, job.trainer(stage));
  }
}

int64_t training_weight_bytes(const Job& job, const RankState& trainer) {
  return sum_over_parameters(job, [&](ParameterId id) {
    return is_sharded(trainer, id) ? trainer.parameters[id].share * value_bytes(job, id)
                                   : weight_bytes(job, trainer, id);
  });
}

int64_t sampling_weight_bytes(const Job& job, const RankState& sampler) {
  const auto formats = formats_of(job);
  return sum_over_parameters(
      job, [&](ParameterId id) { return weight_bytes(job, sampler, id, formats[id]); });
}

int64_t master_bytes(const Job& job, const RankState& trainer) {
  return sum_over_parameters(job, [&](ParameterId id) {
    return trainer.parameters[id].owned * (is_split(job, trainer, id) ? kFloat / 2 : kFloat);
  });
}

int64_t moment_bytes(const Job& job, const RankState& trainer) {
  return Optimizer::kMoments * kFloat *
         sum_over_parameters(job, [&](ParameterId id) { return trainer.parameters[id].owned; });
}

bool has_gradient(const Job& job, ParameterId id) {
  return has_gradient(parameter_of(job, id), job.config.learner.optimizer);
}

int64_t value_bytes(const Job& job, ParameterId id) {
  return bytes_per_value(parameter_of(job, id).precision_under(job.config.precision));
}

int64_t gradient_bytes(const Job& job, const RankState& trainer) {
  const auto whole = [&](ParameterId id) {
    const ParameterShare& own = trainer.parameters[id];
    return has_gradient(job, id) && own.is_shared() ? own.held : 0;
  };
  const int64_t kept = sum_over_parameters(job, [&](ParameterId id) {
    const ParameterShare& own = trainer.parameters[id];
    return has_gradient(job, id) ? own.owned + (own.leaves_domain() ? own.share : 0) : 0;
  });
  const bool defers = job.config.learner.optimizer.defer_grad_sync;
  return kFloat *
         (kept + (defers ? sum_over_parameters(job, whole) : most_of_any_unit(trainer, whole)));
}

// On a CPU every rank's terms arrive, and are summed there.
int64_t reduce_unit_bytes(const Job& job, const RankState& trainer) {
  const auto reduced = [&](int64_t terms, int64_t sum) {
    return (job.on_cpu() ? 2 : 1) * terms + sum;
  };
  return kFloat * most_of_any_unit(trainer, [&](ParameterId id) {
           const ParameterShare& own = trainer.parameters[id];
           if (!has_gradient(job, id)) return int64_t{0};
           return (own.is_shared() ? reduced(own.held, own.share) : 0) +
                  (own.leaves_domain() ? reduced(own.share, own.owned) : 0);
         });
}

int64_t gather_unit_bytes(const Job& job, const RankState& trainer) {
  return most_of_any_unit(trainer, [&](ParameterId id) {
    const int64_t wire = value_bytes(job, id);
    const int64_t unpacked = job.on_cpu() ? kFloat : wire;
    return is_sharded(trainer, id) ? trainer.parameters[id].held * (2 * wire + 2 * unpacked) : 0;
  });
}

// Allowances: a communicator has buffers for each channel of its rings, and for each peer that an
// all-to-all reaches. Groups with the same members are one.
int64_t communicator_bytes(const Job& job, std::span<const Place> places) {
  constexpr int64_t kEach = 256 << 20;
  constexpr int64_t kEachPeer = 8 << 20;
  constexpr int64_t kMostPeers = 64;  // A refit reaches only the owners of a rank's shares.
  if (job.on_cpu()) return 0;
  std::set<Axis> groups{{job.ranks, 1}};
  for (const Place& place : places) {
    for (const Axis& axis : axes_of(place)) groups.insert(axis);
  }
  int64_t bytes = 0;
  for (const Axis& group : groups) {
    if (group.size > 1) bytes += kEach + kEachPeer * std::min(group.size - 1, kMostPeers);
  }
  return bytes;
}

int64_t refit_buffer_bytes(const Job& job, const RankState& trainer, const RankState& sampler,
                           bool trains, bool samples) {
  int64_t most = 0;
  if (trains) {
    most = std::max(reduce_unit_bytes(job, trainer),
                    redistribution_bytes(job, &trainer, &trainer, trainer));
  }
  if (!job.config.sampler_has_own_model()) return most;
  // Quantising takes a weight through BF16 and FP32 to its codes.
  const auto formats = formats_of(job);
  const int64_t quantising = most_of_any_parameter(job, [&](ParameterId id) {
    return samples && formats[id] ? (2 + kFloat) * sampler.parameters[id].held : 0;
  });
  const RankState* source = trains ? &trainer : nullptr;
  const bool in_place =
      trains && samples && trainer.place.layout.with_whole_rows() == sampler.place.layout;
  const RankState* target = in_place ? source : samples ? &sampler : nullptr;
  const int64_t joined = trains ? joined_bytes(job, trainer) : 0;
  return std::max(most, joined + quantising + redistribution_bytes(job, source, target, sampler));
}

// A stored tensor is read whole and widened: into its master, or else into a copy that is packed.
int64_t load_buffer_bytes(const Job& job, const RankState& rank) {
  const bool packs = job.config.lora || job.config.has_reference_model();
  int64_t unwritten = training_weight_bytes(job, rank);  // A host has not committed these yet.
  return most_of_any_parameter(job, [&](ParameterId id) {
    const int64_t held = rank.parameters[id].held;
    const int64_t owned = rank.parameters[id].owned;
    if (!job.on_cpu()) return packs || is_split(job, rank, id) ? held * kFloat : 0;
    if (!job.config.lora) {
      return std::min(owned, largest_stored_tensor(parameter_of(job, id))) * value_bytes(job, id) +
             (is_split(job, rank, id) ? held * kFloat : 0);
    }
    unwritten -= weight_bytes(job, rank, id);
    return held * kFloat - unwritten;
  });
}

// A stored tensor is gathered on one rank and rounded. An adapter's is read back and transposed.
SaveBuffers save_buffer_bytes(const Job& job, const RankState& trainer) {
  const int64_t ranks = trainer.place.ranks;
  const auto gathered = [&](ParameterId id) {
    const Parameter& parameter = parameter_of(job, id);
    const int64_t tensors = parameter.frozen ? 0 : ceil_div(std::ssize(parameter.parts), ranks);
    return tensors * largest_stored_tensor(parameter);
  };
  const auto exported = [&](ParameterId id) {
    const Parameter& parameter = parameter_of(job, id);
    const int64_t rounded = value_bytes(job, id) < kFloat ? value_bytes(job, id) : 0;
    const int64_t bytes = parameter.role == Role::kAdapter ? 2 * kFloat : rounded;
    return parameter.frozen ? 0 : largest_stored_tensor(parameter) * bytes;
  };
  const int64_t messages = ranks == 1 ? 0 : 2 * kFloat * most_of_any_parameter(job, gathered);
  return {messages + joined_bytes(job, trainer), most_of_any_parameter(job, exported)};
}

int64_t checkpoint_bytes(const Job& job) {
  const int64_t state =
      kFloat * (job.config.checkpointing.save_optimizer ? 1 + Optimizer::kMoments : 1);
  return sum_over_parameters(job, [&](ParameterId id) {
    const Parameter& parameter = parameter_of(job, id);
    // An adapter is in both model/ and adapter/, in FP32.
    const int64_t exported = parameter.role == Role::kAdapter ? 2 * kFloat : value_bytes(job, id);
    return parameter.frozen ? 0 : parameter.box().values() * (state + exported);
  });
}

}  // namespace samestep
