#include "cuda/replay.h"

namespace loopfuse::cuda {
namespace {

// Without a workspace of its own, cuBLAS would add allocations to the graph.
constexpr int64_t kCublasWorkspaceBytes = 32 << 20;

}  // namespace

bool Replay::is_possible(const Device& device, const GpuQueue& queue) {
  int state = kNotCapturing;
  device.check(device.driver().cuStreamIsCapturing(queue.stream, &state), "inspect a stream");
  return state == kNotCapturing;
}

GpuQueue Replay::prepare_capture(char* workspace) const {
  const CublasApi& cublas = device_.cublas();
  Device::Capture& capture = device_.capture_;
  if (capture.stream == nullptr) {
    device_.check(device_.driver().cuStreamCreate(&capture.stream, kNonBlockingStream),
                  "create a stream");
  }
  if (capture.cublas == nullptr) {
    check_cublas(cublas.cublasCreate_v2(&capture.cublas), "start");
  }
  int math_mode = 0;
  check_cublas(cublas.cublasGetMathMode(queue_.cublas, &math_mode), "tell its precision");
  check_cublas(cublas.cublasSetMathMode(capture.cublas, math_mode), "set its precision");
  // In this order, because setting the stream forgets the workspace.
  check_cublas(cublas.cublasSetStream_v2(capture.cublas, capture.stream), "take a stream");
  check_cublas(cublas.cublasSetWorkspace_v2(capture.cublas, workspace, kCublasWorkspaceBytes),
               "take a workspace");
  return {.stream = capture.stream, .cublas = capture.cublas};
}

Replay::Replay(const Device& device, const GpuQueue& queue,
               const std::function<void(const GpuQueue&)>& work)
    : device_(device), queue_(queue), executable_(nullptr, device.driver().cuGraphExecDestroy) {
  const DriverApi& driver = device.driver();
  char* workspace = queue.allocate(kCublasWorkspaceBytes);
  const std::scoped_lock lock(device.capture_.mutex);
  const GpuQueue capturing = prepare_capture(workspace);
  device.check(driver.cuStreamBeginCapture_v2(capturing.stream, kRelaxedCapture), "begin a graph");
  std::exception_ptr failure;
  try {
    work(capturing);
  } catch (...) {
    failure = std::current_exception();  // the stream must leave capture either way
  }
  Handle graph = nullptr;
  const Status ended = driver.cuStreamEndCapture(capturing.stream, &graph);
  const Owner graph_owner(graph, driver.cuGraphDestroy);
  if (failure) {
    std::rethrow_exception(failure);
  }
  device.check(ended, "end a graph");
  Handle executable = nullptr;
  device.check(driver.cuGraphInstantiateWithFlags(&executable, graph, 0), "instantiate a graph");
  executable_.reset(executable);
}

void Replay::launch() const {
  device_.check(device_.driver().cuGraphLaunch(executable_.get(), queue_.stream), "launch a graph");
}

}  // namespace loopfuse::cuda
