#include "cuda/module.h"

#include <algorithm>
#include <cstring>

#include "cuda/gemm.h"
#include "emit/emit_device.h"

namespace loopfuse::cuda {
namespace {

constexpr const char* kCopyKernel = "strided_copy";
constexpr const char* kUploadKernel = "upload_sizes";
constexpr int64_t kThreadsPerProcessor = 8192;  // a few times what one holds; then threads loop

int64_t size(lf::Range range) { return range.last - range.first; }

}  // namespace

Module::Module(const DeviceSchedule& plan, const std::string& source, const Device& device)
    : plan_(plan), device_(device), module_(device.module(source)) {
  const Device::Scope scope(device);
  can_reside_ = plan.residence && prepare(*plan.residence);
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

/// Reserves its shared memory. False if the blocks of a crew could not all run at once.
bool Module::prepare(const Residence& residence) const {
  const DriverApi& driver = device_.driver();
  Handle function = kernel(kernel_name(residence));
  device_.check(
      driver.cuFuncSetAttribute(function, kMostDynamicSharedBytes, residence.shared_bytes),
      "reserve shared memory");
  int blocks = 0;
  device_.check(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &blocks, function, residence.threads, residence.shared_bytes),
                "measure occupancy");
  return residence.blocks == 1 || (blocks > 0 && device_.attribute(kHasCooperativeLaunch) != 0);
}

Module::Grid Module::grid_for(int64_t threads, int64_t largest_block) const {
  const int64_t block = std::clamp(round_up(threads, kWarpThreads), kWarpThreads, largest_block);
  const int64_t most_blocks = kThreadsPerProcessor / block * device_.limits().processors;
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

void Module::launch(const DeviceTask& task, const Arguments& arguments) const {
  const lf::Part& part = arguments.header.part;
  if (task.by_cublas) {
    multiply(device_.cublas(), arguments.queue.cublas, resized(task.product, arguments.resize),
             arguments.arrays, part);
  } else if (task.kind == DeviceTask::Kind::Host) {
    arguments.call_host(task.index, part.steps);
  } else {
    const int64_t threads = task.map.threads(size(part.steps), size(part.rows), arguments.resize);
    start(task.name, grid_for(threads), frame_of(arguments).data(), arguments.queue);
  }
}

void Module::launch(const DeviceTasks& tasks, const Arguments& arguments) const {
  const lf::Range steps = arguments.header.part.steps;
  for (const DeviceTask& task : tasks) {
    if (task.sized != Level::Step) {
      launch(task, arguments);
      continue;
    }
    Arguments one_step = arguments;
    for (int64_t t = steps.first; t < steps.last; ++t) {
      one_step.header.part.steps = {t, t + 1};
      launch(task, one_step);
    }
  }
}

void Module::launch_crews(const Residence& residence, const Arguments& arguments) const {
  const int64_t rows = size(arguments.header.part.rows);
  std::vector<char> frame = frame_of(arguments);
  void* parameter = frame.data();
  if (residence.blocks == 1) {
    start(kernel_name(residence), {rows, residence.threads, residence.shared_bytes}, parameter,
          arguments.queue);
    return;
  }
  const int64_t crews = std::min(rows, device_.limits().processors / residence.blocks);
  clear(arguments.header.arrivals, crews * sizeof(lf::Arrivals), arguments.queue);
  device_.check(
      device_.driver().cuLaunchCooperativeKernel(
          kernel(kernel_name(residence)), crews * residence.blocks, 1, 1, residence.threads, 1, 1,
          residence.shared_bytes, arguments.queue.stream, &parameter),
      "launch a cooperative kernel");
}

void Module::launch_recurrence(Arguments arguments) const {
  const auto [steps, rows] = arguments.header.part;
  const DeviceTasks& step = plan_.in(Phase::Step);
  if (plan_.is_per_element) {
    // Small blocks, so that a small state too is spread over many processors.
    const int64_t threads = step[0].map.threads(1, size(rows), arguments.resize);
    start(kPerElementKernel, grid_for(threads, 2 * kWarpThreads), frame_of(arguments).data(),
          arguments.queue);
  } else if (can_reside_ && plan_.resides(size(rows), arguments.resize)) {
    launch_crews(*plan_.residence, arguments);
  } else {
    for (int64_t t = steps.first; t < steps.last; ++t) {
      arguments.header.part.steps = {t, t + 1};
      launch(step, arguments);
    }
  }
}

void Module::launch(lf::Copy copy, const GpuQueue& queue) const {
  start(kCopyKernel, grid_for(copy.elements), &copy, queue);
}

void Module::launch(lf::Upload upload, const GpuQueue& queue) const {
  start(kUploadKernel, grid_for(upload.steps * upload.rows), &upload, queue);
}

void Module::clear(void* data, int64_t bytes, const GpuQueue& queue) const {
  device_.check(device_.driver().cuMemsetD8Async(address(data), 0, bytes, queue.stream),
                "clear memory");
}

}  // namespace loopfuse::cuda
