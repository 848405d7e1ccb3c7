// What a rank keeps from step to step, and when it is on the device.
#pragma once

#include <map>
#include <string>

#include "commands/plan/shares.h"
#include "workers/residency.h"

namespace samestep {

using Parts = std::map<std::string, int64_t>;  // In bytes.

int64_t sum_of(const Parts& parts);
// Leaves out the parts that are 0.
Parts operator+(Parts parts, const Parts& more);

// Of one rank, which has either role or both.
class Holdings {
 public:
  Holdings(const Job& job, const RankState& trainer, const RankState& sampler, bool trains);

  // What it has throughout, and what it has besides during an activity.
  Parts lasting() const;
  Parts visiting(Activity activity) const;
  Parts during(Activity activity) const { return lasting() + visiting(activity); }

  // What waits in the host's memory at some time, and what is copied there and back in a step.
  int64_t host_bytes() const;
  double copied_bytes(double updates) const;

 private:
  bool is_there(Holding holding, Activity activity) const;
  bool leaves(Holding holding) const;
  int64_t bytes_if_copied(Holding holding) const;

  const Job& job_;
  Parts fixed_;
  std::map<Holding, Parts> parts_;
  bool offloads_ = false;
  bool trains_;
};

}  // namespace samestep
