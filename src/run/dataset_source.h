#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "run/deployment.h"
#include "run/sample_source.h"

namespace samestep {

// Takes groups from a dataset that holds its own samples, for SFT and DPO.
class DatasetSource final : public SampleSource {
 public:
  // Throws an InputError if the rows do not suit the model or the batch.
  static void check(const ModelFolder& folder, const RunConfig& config, const Edge& edge);

  DatasetSource(Deployment& ranks, const RunConfig& config, const Edge& edge);

  const DataOrder& order() const override { return order_; }
  int64_t steps_left(const DataCursor& cursor) const override {
    return cursor.prompts_left(order_) / order_.batch_size();
  }

  void begin(int64_t step, const DataCursor& cursor) override;
  std::vector<Group> take(const Heartbeat& heartbeat) override;
  StepResult close_step(std::span<const Group> groups) override;
  Metrics refit(int64_t step, const Heartbeat& heartbeat) override;
  Metrics validate(const Task& task, const Heartbeat& heartbeat) override;
  void abandon() override {}

 private:
  // A split's rows. The reference never changes, so what it gave a sample is kept for next time.
  // A resumed run computes that again, to the same bits.
  class Rows {
   public:
    explicit Rows(const DemonstrationSource& source) : source_(source) {}
    Group group(int64_t row) const;
    void remember(std::span<const Group> groups);

   private:
    const DemonstrationSource& source_;
    std::vector<std::optional<double>> reference_totals_;  // By row, and then by sample.
  };

  Deployment& ranks_;
  const RunConfig& config_;
  DataOrder order_;
  std::optional<PromptLedger> ledger_;
  Rows training_;
  std::optional<Rows> held_out_;
};

}  // namespace samestep
