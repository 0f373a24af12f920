#include "cuda/module.h"

#include <algorithm>
#include <cstring>

#include "cuda/gemm.h"

namespace loopfuse::cuda {
namespace {

constexpr const char* kCopyKernel = "strided_copy";
constexpr int64_t kBlocksPerProcessor = 8;    // a larger grid gains nothing
constexpr int64_t kMostCooperativeRows = 64;  // an estimate of where cuBLAS overtakes it

}  // namespace

Module::Module(const Loop& loop, const Device& device)
    : schedule_(make_schedule(loop, Dialect::Cuda)),
      device_(device),
      code_(emit_device(schedule_, device.limits())) {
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
        reserve_shared_memory(task);
      }
    }
  }
  if (code_.cooperative && device.attribute(kHasCooperativeLaunch) != 0) {
    find(code_.cooperative->name);
    reserve_shared_memory(*code_.cooperative);
    can_cooperate_ = fits_on_every_processor(*code_.cooperative);
  }
}

void Module::reserve_shared_memory(const DeviceTask& task) {
  device_.check(device_.driver().cuFuncSetAttribute(kernels_.at(task.name), kMostDynamicSharedBytes,
                                                    code_.shared_bytes),
                "reserve shared memory");
}

bool Module::fits_on_every_processor(const DeviceTask& task) const {
  int blocks = 0;
  device_.check(device_.driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &blocks, kernels_.at(task.name), kBlockThreads, code_.shared_bytes),
                "measure occupancy");
  return blocks > 0;
}

bool Module::cooperates(int64_t rows) const {
  return can_cooperate_ && rows <= kMostCooperativeRows;
}

bool Module::is_resident(const DeviceTask& task) const {
  return code_.recurrence == Recurrence::BlockResident && &task == code_.in(Phase::Step).data();
}

Module::Grid Module::grid_for(int64_t threads) const {
  const int64_t block = std::clamp(round_up(threads, kWarpThreads), kWarpThreads, kBlockThreads);
  return {std::clamp<int64_t>(ceil_div(threads, block), 1,
                              kBlocksPerProcessor * device_.limits().processors),
          block, 0};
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
  if (code_.cooperative && &task == &*code_.cooperative) {
    void* parameter = frame.data();
    device_.check(device_.driver().cuLaunchCooperativeKernel(
                      kernels_.at(task.name), device_.limits().processors, 1, 1, kBlockThreads, 1,
                      1, code_.shared_bytes, queue.stream, &parameter),
                  "launch a cooperative kernel");
    return;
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
