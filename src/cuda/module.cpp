#include "cuda/module.h"

#include <algorithm>
#include <cstring>

#include "cuda/gemm.h"
#include "emit/emit_device.h"

namespace loopfuse::cuda {
namespace {

constexpr const char* kCopyKernel = "strided_copy";
constexpr int64_t kBlocksPerProcessor = 8;    // 2,048 threads: all that a processor holds
constexpr int64_t kMostCooperativeRows = 64;  // an estimate of where cuBLAS overtakes it

int64_t size(lf::Range range) { return range.last - range.first; }

}  // namespace

Module::Module(const DeviceSchedule& plan, const std::string& source, const Device& device)
    : plan_(plan), device_(device), module_(device.module(source)) {
  const Device::Scope scope(device);
  if (plan.recurrence == Recurrence::BlockResident) {
    reserve_shared_memory(kResidentKernel);
  }
  if (!plan.divided.empty() && device.attribute(kHasCooperativeLaunch) != 0) {
    reserve_shared_memory(kCooperativeKernel);
    can_cooperate_ = fits_on_every_processor(kCooperativeKernel);
  }
}

Handle Module::kernel(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  Handle& found = kernels_[name];
  if (found == nullptr) {
    device_.check(device_.driver().cuModuleGetFunction(&found, module_, name.c_str()),
                  "find a kernel");
  }
  return found;
}

void Module::reserve_shared_memory(const char* name) const {
  device_.check(device_.driver().cuFuncSetAttribute(kernel(name), kMostDynamicSharedBytes,
                                                    plan_.shared_bytes),
                "reserve shared memory");
}

bool Module::fits_on_every_processor(const char* name) const {
  int blocks = 0;
  device_.check(device_.driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &blocks, kernel(name), kBlockThreads, plan_.shared_bytes),
                "measure occupancy");
  return blocks > 0;
}

bool Module::launches_each_step(int64_t rows) const {
  const bool cooperates = can_cooperate_ && rows <= kMostCooperativeRows;
  return plan_.recurrence == Recurrence::General && !cooperates;
}

Module::Grid Module::grid_for(int64_t threads) const {
  const int64_t block = std::clamp(round_up(threads, kWarpThreads), kWarpThreads, kBlockThreads);
  const int64_t most_blocks = kBlocksPerProcessor * device_.limits().processors;
  return {std::clamp<int64_t>(ceil_div(threads, block), 1, most_blocks), block, 0};
}

/// The one parameter of a generated kernel.
std::vector<char> Module::frame_of(const Arguments& arguments) const {
  std::vector<char> frame(sizeof(lf::Launch) + plan_.slots.size() * sizeof(lf::Array));
  std::memcpy(frame.data(), &arguments.header, sizeof(lf::Launch));
  for (size_t i = 0; i < plan_.slots.size(); ++i) {
    std::memcpy(&frame[sizeof(lf::Launch) + i * sizeof(lf::Array)],
                &arguments.arrays[plan_.slots[i]], sizeof(lf::Array));
  }
  return frame;
}

void Module::start(const std::string& name, Grid grid, void* parameter,
                   const GpuQueue& queue) const {
  device_.check(
      device_.driver().cuLaunchKernel(kernel(name), grid.blocks, 1, 1, grid.threads, 1, 1,
                                      grid.shared_bytes, queue.stream, &parameter, nullptr),
      "launch a kernel");
}

void Module::launch(const std::vector<DeviceTask>& tasks, const Arguments& arguments) const {
  const lf::Part& part = arguments.header.part;
  for (const DeviceTask& task : tasks) {
    if (task.kind == DeviceTask::Kind::Cublas) {
      multiply(device_.cublas(), arguments.queue.cublas, task.product, arguments.arrays, part);
    } else if (task.kind == DeviceTask::Kind::Host) {
      arguments.call_host(task.index, part.steps);
    } else {
      const Grid grid = grid_for(task.map.threads(size(part.steps), size(part.rows)));
      start(task.name, grid, frame_of(arguments).data(), arguments.queue);
    }
  }
}

void Module::launch_recurrence(Arguments arguments) const {
  const auto [steps, row_range] = arguments.header.part;
  const int64_t rows = size(row_range);
  const std::vector<DeviceTask>& step = plan_.in(Phase::Step);
  if (launches_each_step(rows)) {
    for (int64_t t = steps.first; t < steps.last; ++t) {
      arguments.header.part.steps = {t, t + 1};
      launch(step, arguments);
    }
    return;
  }
  std::vector<char> frame = frame_of(arguments);
  void* parameter = frame.data();
  if (plan_.recurrence == Recurrence::PerElement) {
    start(kPerElementKernel, grid_for(step[0].map.threads(1, rows)), parameter, arguments.queue);
  } else if (plan_.recurrence == Recurrence::BlockResident) {
    start(kResidentKernel, {rows, plan_.resident_threads, plan_.shared_bytes}, parameter,
          arguments.queue);
  } else {
    clear(arguments.header.arrivals, sizeof(*arguments.header.arrivals), arguments.queue);
    device_.check(device_.driver().cuLaunchCooperativeKernel(
                      kernel(kCooperativeKernel), device_.limits().processors, 1, 1, kBlockThreads,
                      1, 1, plan_.shared_bytes, arguments.queue.stream, &parameter),
                  "launch a cooperative kernel");
  }
}

void Module::launch(lf::Copy copy, const GpuQueue& queue) const {
  start(kCopyKernel, grid_for(copy.elements), &copy, queue);
}

void Module::clear(void* data, int64_t bytes, const GpuQueue& queue) const {
  device_.check(device_.driver().cuMemsetD8Async(address(data), 0, bytes, queue.stream),
                "clear memory");
}

}  // namespace loopfuse::cuda
