#include "cpu/backend.h"

#include <mutex>

#include "cpu/partition.h"
#include "cpu/worker.h"
#include "emit/emit_cpu.h"
#include "toolchain/cache.h"
#include "toolchain/target.h"

namespace loopfuse {
namespace {

using cpu::CpuWorker;

class CpuExecution : public Execution {
 public:
  CpuExecution(const Schedule& schedule, const lf::Entries& entries, const Assignment& assignment)
      : leader_(schedule, entries, assignment, nullptr, /*is_first=*/false) {
    leader_.set_up();
    for (int64_t index = 0; index < assignment.partition.workers; ++index) {
      workers_.push_back(
          std::make_unique<CpuWorker>(schedule, entries, assignment, &leader_, index == 0));
    }
  }

  Worker& worker(int64_t index) override { return *workers_[index]; }
  void finish() override { leader_.finish(workers_); }

 private:
  CpuWorker leader_;
  std::vector<std::unique_ptr<CpuWorker>> workers_;
};

class CpuKernel : public Kernel {
 public:
  explicit CpuKernel(Loop loop) : Kernel(make_schedule(std::move(loop), Dialect::Cpu)) {}

  std::string source() const override { return emit_cpu(schedule(), host_target().vector_bytes); }

  void build() const override {
    const std::scoped_lock lock(mutex_);
    if (entries_ == nullptr) {
      entries_ = static_cast<const lf::Entries*>(load_symbol(source(), kEntriesSymbol));
    }
  }

  std::unique_ptr<Execution> start(const Assignment& assignment) const override {
    build();
    return std::make_unique<CpuExecution>(schedule(), *entries_, assignment);
  }

 private:
  mutable std::mutex mutex_;
  mutable const lf::Entries* entries_ = nullptr;
};

class CpuBackend : public Backend {
 public:
  [[nodiscard]] bool is_gpu() const override { return false; }
  [[nodiscard]] int64_t vector_bytes() const override { return host_target().vector_bytes; }

  [[nodiscard]] std::unique_ptr<Kernel> make_kernel(Loop loop) const override {
    return std::make_unique<CpuKernel>(std::move(loop));
  }

  [[nodiscard]] Partition partition(const Footprint& footprint, int64_t steps, int64_t rows,
                                    const Resources& resources) const override {
    return cpu::divide_run(footprint, steps, rows, resources.threads.count);
  }

  [[nodiscard]] std::shared_ptr<char> allocate(int64_t bytes,
                                               const Resources& /*resources*/) const override {
    const auto owner = std::make_shared<Scratch>(bytes);
    return {owner, owner->data()};
  }

  void will_fill(char* data, int64_t bytes) const override { prefer_huge_pages(data, bytes); }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace loopfuse
