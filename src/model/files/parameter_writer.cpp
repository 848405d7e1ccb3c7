#include "model/files/parameter_writer.h"

#include <deque>

#include "core/error.h"

namespace samestep {
namespace {

// The values that a delivery brings to this rank, as one stream.
class Stream {
 public:
  Stream(const Redistribution& redistribution, Redistribution::Source source)
      : redistribution_(redistribution),
        source_(std::move(source)),
        device_(source_(0).first.device()) {}

  // They never span two parameters.
  Tensor take(int64_t count) {
    while (ready_.empty()) {
      for (auto& [id, values] : redistribution_.fetch(fetched_++, source_, device_))
        ready_.push_back(values);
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
