#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include <exception>

#include "core/error.h"
#include "core/timer.h"
#include "ops/cuda/runtime/runtime.h"

// LibTorch's graphs, which have its allocator set a capture's temporaries aside in a pool.
namespace samestep::cuda {
namespace {

using Graph = std::shared_ptr<at::cuda::CUDAGraph>;

// CUDA's own error is cleared too, so that the plain launch does not see it.
std::exception_ptr failure_of(const std::function<void()>& work) {
  try {
    work();
    return nullptr;
  } catch (...) {
    cudaGetLastError();
    return std::current_exception();
  }
}

// If CUDA has invalidated a capture, older releases of torch leave their allocators recording for
// it. The card's would then never free a block again, and the host's still points at the graph.
void abandon(const Graph& graph, at::Device device, c10::MempoolId_t pool) {
  failure_of([&] { c10::cuda::CUDACachingAllocator::endAllocateToPool(device.index(), pool); });
  failure_of([&] { graph->reset(); });  // NCCL cannot shut down while a graph holds its calls.
  static auto& abandoned = *new std::vector<Graph>();
  abandoned.push_back(graph);
}

// torch's watchdog does not see a collective that is replayed, so a broken link would hang the run.
// The wait costs nothing, as a step's results are read next.
void replay_and_wait(const Graph& graph, at::Device device) {
  constexpr double kPatienceSeconds = 600;
  graph->replay();  // On the current stream.
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device.index());
  for (const Stopwatch watch; !stream.query();) {
    if (watch.seconds() > kPatienceSeconds)
      throw LostContact(concat("A decode step did not end in ", kPatienceSeconds, " s"));
  }
}

}  // namespace

Capture new_graph_capture(at::Device device) {
  // The default stream cannot be captured. A pool's blocks are reused only on the same stream.
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool(false, device.index());
  return [=, pool = at::cuda::graph_pool_handle()](const std::function<void()>& work) -> Replay {
    // The pool takes new memory, and during a capture the allocator cannot free idle blocks for it.
    c10::cuda::CUDACachingAllocator::emptyCache();
    const c10::cuda::CUDAStreamGuard on_stream(stream);
    const Graph graph = std::make_shared<at::cuda::CUDAGraph>();
    // Other threads, such as NCCL's watchdog, may go on calling CUDA.
    graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    const std::exception_ptr of_work = failure_of(work);
    const std::exception_ptr of_end = failure_of([&] { graph->capture_end(); });
    if (of_end) abandon(graph, device, pool);
    if (of_work || of_end) std::rethrow_exception(of_work ? of_work : of_end);
    return [graph, device] { replay_and_wait(graph, device); };
  };
}

}  // namespace samestep::cuda
