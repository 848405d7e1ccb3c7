#include "model/files/parameter_writer.h"

#include <algorithm>
#include <deque>

#include "core/error.h"
#include "model/files/parameter_reader.h"
#include "model/files/stored_order.h"

namespace samestep {
namespace {

// The values that a Redistribution brings to this rank, as one stream.
class Stream {
 public:
  Stream(const Redistribution& redistribution, Redistribution::Source source)
      : redistribution_(redistribution),
        source_(std::move(source)),
        device_(source_(0).first.device()) {}

  // The values must all belong to one parameter.
  Tensor take(int64_t count) {
    while (ready_.empty()) {
      for (auto& [id, values] : redistribution_.fetch(fetched_++, source_, device_)) {
        if (values.numel() > 0) ready_.push_back(values);
      }
    }
    Tensor taken = ready_.front().narrow(0, 0, count);
    ready_.front() = ready_.front().slice(0, count);
    if (ready_.front().numel() == 0) ready_.pop_front();
    return taken;
  }

  // Other ranks may still need this one's values.
  void finish() {
    while (fetched_ < redistribution_.buckets())
      redistribution_.fetch(fetched_++, source_, device_);
  }

 private:
  const Redistribution& redistribution_;
  Redistribution::Source source_;
  at::Device device_;
  size_t fetched_ = 0;
  std::deque<Tensor> ready_;
};

}  // namespace

// Each tensor goes to the least loaded rank, so that consecutive tensors keep many ranks busy.
ParameterFiles::ParameterFiles(ParameterTable table, int64_t ranks, int64_t rank)
    : table_(std::move(table)), ranks_(ranks), rank_(rank) {
  std::vector<int64_t> loads(ranks);
  for (ParameterId id = 0; id < table_.parameters.size(); ++id) {
    const Parameter& parameter = table_.parameters[id];
    Interval rows;
    for (size_t part = 0; part < parameter.parts.size(); ++part) {
      rows = {rows.end(), parameter.parts[part].rows};
      const int64_t writer = std::ranges::min_element(loads) - loads.begin();
      loads[writer] += parameter.box_of(rows).values();
      entries_.push_back({id, part, rows, writer});
    }
  }
  std::ranges::stable_sort(entries_, {}, &Entry::writer);
}

std::vector<Placement> ParameterFiles::placements() const {
  std::vector<Placement> placements(table_.parameters.size(), Placement(ranks_));
  for (const auto& [id, part, rows, writer] : entries_) {
    placements[id][writer].push_back(table_.parameters[id].box_of(rows));
  }
  return placements;
}

at::ScalarType ParameterFiles::type_of(ParameterId id, Precision precision) const {
  return stored_type(format_of(table_.parameters[id].precision_under(precision)));
}

void ParameterFiles::write(const std::filesystem::path& folder, const std::string& stem,
                           Precision precision, const Rows& values_of,
                           const TensorFiles* passengers) const {
  std::vector<TensorInfo> infos;
  std::vector<int64_t> writers;
  for (const auto& [id, part, rows, writer] : entries_) {
    const Parameter& parameter = table_.parameters[id];
    infos.push_back({parameter.parts[part].name,
                     type_of(id, precision) == at::kFloat ? "F32" : "BF16",
                     parameter.shape_of(parameter.parts[part])});
    writers.push_back(writer);
  }
  if (passengers != nullptr)
    std::ranges::copy(exported_passengers(table_, *passengers), std::back_inserter(infos));
  writers.resize(infos.size(), entries_.back().writer);

  Tensor current;
  const auto next_bytes = [&](size_t index) {
    current.reset();  // So that two are never held.
    if (index < entries_.size()) {
      const Entry& entry = entries_[index];
      current = values_of(entry.id, entry.rows).to(at::kCPU, type_of(entry.id, precision));
      if (const StoredTensor& part = table_.parameters[entry.id].parts[entry.part]; part.stack > 0)
        current = to_stored_order(part, current.view({part.stack, part.rows / part.stack, -1}));
    } else {
      current = read_passenger(table_, *passengers, infos[index].name);
    }
    return bytes_of(current);
  };
  write_tensor_files(folder, stem, infos, next_bytes, kMaxShardBytes, {writers, rank_});
}

ParameterWriter::ParameterWriter(const ParameterTable& table, const RankGroup& ranks,
                                 std::span<const Placement> owned)
    : table_(table),
      files_(table.trained(), ranks.size(), ranks.rank()),
      redistribution_(ranks, owned, files_.placements()) {}

void ParameterWriter::write(const std::filesystem::path& folder, const std::string& stem,
                            Precision precision, const Values& values_of,
                            const TensorFiles* passengers) const {
  Stream stream(redistribution_,
                [&](size_t id) { return std::pair(values_of(id), files_.type_of(id, precision)); });
  const auto next = [&](ParameterId id, Interval rows) {
    return stream.take(table_.parameters[id].box_of(rows).values());
  };
  then_in_any_case([&] { files_.write(folder, stem, precision, next, passengers); },
                   [&] { stream.finish(); });
}

}  // namespace samestep
