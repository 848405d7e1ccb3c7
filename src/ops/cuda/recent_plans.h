#pragma once

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>

namespace samestep::cuda {

// An LRU cache of plans. Every layer of a batch sees the same layout, so what is derived from it is
// uploaded once. `Plan::is_for` compares contents, as the next batch may reuse an address.
template <class Plan>
class RecentPlans {
 public:
  template <class... Key>
  std::shared_ptr<const Plan> find_or_make(const auto& platform, const Key&... key) {
    // A sampler and a trainer may alternate, and each may have several batches in flight.
    constexpr size_t kKept = 8;
    const std::scoped_lock lock(mutex_);
    const auto found =
        std::ranges::find_if(plans_, [&](const auto& plan) { return plan->is_for(key...); });
    if (found != plans_.end()) {
      plans_.splice(plans_.begin(), plans_, found);
    } else {
      const c10::InferenceMode off(false);  // Autograd may come to save its tensors.
      plans_.push_front(std::make_shared<const Plan>(platform, key...));
      if (plans_.size() > kKept) plans_.pop_back();
    }
    return plans_.front();
  }

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<const Plan>> plans_;
};

}  // namespace samestep::cuda
