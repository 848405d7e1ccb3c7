#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

#include "workers/worker_group.h"

namespace samestep {

// All ranks' samplers as one Generator. A request that continues a sample goes to the replica that
// caches it. Other requests are spread so that replicas have equally many unfinished samples.
class SamplerPool final : public Generator {
 public:
  // The samplers are the last ranks of the worker group.
  SamplerPool(WorkerGroup& workers, const Place& place)
      : workers_(workers),
        place_(place),
        commands_(place_.replicas()),
        unfinished_(place_.replicas()) {}

  void submit(Request request) override;
  bool idle() const override { return waiting_.empty() && pieces_.empty(); }
  std::vector<Completion> step() override;
  void cancel(int64_t request_id) override;
  void abandon_all() override;

 private:
  // The samples of a request that one replica was given.
  struct Piece {
    int64_t request_id;
    int64_t replica;
    int64_t first_sample;
    int64_t unfinished;
    std::optional<uint64_t> prompt_digest;  // If it may be continued.
  };

  std::optional<int64_t> take_home_of(const Tokens& prompt);
  void assign(const Request& request, Interval samples, int64_t replica);
  void distribute();
  Completion accept(Completion completion);

  WorkerGroup& workers_;
  Place place_;
  std::vector<SampleCommand> commands_;  // The next for each replica.
  Counts unfinished_;                    // Samples, by replica.
  std::vector<Request> waiting_;
  std::map<int64_t, Piece> pieces_;  // By the id that the replica knows.
  // Each parked sample's replica, by the digest of its tokens. A collision costs only time.
  std::unordered_map<uint64_t, int64_t> homes_;
  int64_t next_id_ = 0;
};

}  // namespace samestep
