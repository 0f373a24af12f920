#include "cuda/module.h"

#include <algorithm>
#include <cstring>

#include "cuda/gemm.h"

namespace loopfuse::cuda {
namespace {

constexpr const char* kCopyKernel = "strided_copy";

}  // namespace

Module::Module(const Schedule& schedule, const Device& device)
    : schedule_(schedule),
      device_(device),
      code_(emit_device(schedule, device.attribute(kMostSharedBytesPerBlock))) {
  Handle module = device.module(code_.source);
  const DriverApi& driver = device.driver();
  const Device::Scope scope(device);
  const auto find = [&](const std::string& name) {
    device.check(driver.cuModuleGetFunction(&kernels_[name], module, name.c_str()),
                 "find a kernel");
  };
  find(kCopyKernel);
  for (const DeviceTask& task : code_.row_sums) {
    find(task.name);
  }
  for (const std::vector<DeviceTask>& tasks : code_.tasks) {
    for (const DeviceTask& task : tasks) {
      if (!task.product) {
        find(task.name);
      }
      if (is_resident(task)) {
        device.check(driver.cuFuncSetAttribute(kernels_[task.name], kMostDynamicSharedBytes,
                                               code_.shared_bytes),
                     "reserve shared memory");
      }
    }
  }
}

bool Module::is_resident(const DeviceTask& task) const {
  return code_.recurrence == Recurrence::BlockResident && &task == code_.in(Phase::Step).data();
}

Module::Grid Module::grid_for(int64_t threads) const {
  const int64_t block = std::clamp(round_up(threads, kWarpThreads), kWarpThreads, kBlockThreads);
  return {std::clamp<int64_t>(ceil_div(threads, block), 1, device_.most_blocks()), block, 0};
}

void Module::start(const std::string& kernel, Grid grid, void* parameter,
                   const Queue& queue) const {
  device_.check(
      device_.driver().cuLaunchKernel(kernels_.at(kernel), grid.blocks, 1, 1, grid.threads, 1, 1,
                                      grid.shared_bytes, queue.stream, &parameter, nullptr),
      "launch a kernel");
}

void Module::launch(const DeviceTask& task, const lf::Launch& launch,
                    std::span<const lf::Array> arrays, const Queue& queue) const {
  if (task.product) {
    multiply(device_.cublas(), queue.cublas, *task.product, arrays, launch.part);
    return;
  }
  std::vector<char> frame(sizeof(launch) + code_.slots.size() * sizeof(lf::Array));
  std::memcpy(frame.data(), &launch, sizeof(launch));
  for (size_t i = 0; i < code_.slots.size(); ++i) {
    std::memcpy(&frame[sizeof(launch) + i * sizeof(lf::Array)], &arrays[code_.slots[i]],
                sizeof(lf::Array));
  }
  const int64_t steps = launch.part.steps.last - launch.part.steps.first;
  const int64_t rows = launch.part.rows.last - launch.part.rows.first;
  Grid grid = grid_for(task.map.threads(steps, rows));
  if (is_resident(task)) {
    grid = {rows, code_.resident_threads, code_.shared_bytes};
  }
  start(task.name, grid, frame.data(), queue);
}

void Module::launch(lf::Copy copy, const Queue& queue) const {
  start(kCopyKernel, grid_for(copy.elements), &copy, queue);
}

}  // namespace loopfuse::cuda
