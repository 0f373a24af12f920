// Each task becomes a device function that any team of threads can run on any part of the steps and
// rows. The ways to run the recurrence differ only in the kernel that calls those functions.

#include "emit/emit_device.h"

#include "emit/embedded.h"
#include "emit/emit_nest.h"
#include "emit/emit_routine.h"
#include "emit/spelling.h"

namespace loopfuse {
namespace {

using Kind = DeviceTask::Kind;

class DeviceEmitter {
 public:
  DeviceEmitter(const Schedule& schedule, const DeviceSchedule& device)
      : schedule_(schedule), device_(device) {}

  std::string run() && {
    emit_prelude();
    for (int phase = 0; phase < count_of(device_.tasks); ++phase) {
      emit_phase(static_cast<Phase>(phase));
    }
    for (const DeviceTask& task : device_.row_sums) {
      emit_row_sum(task);
    }
    return std::move(out_).take();
  }

 private:
  void emit_prelude() {
    for (const std::string_view header :
         {"abi.h", "device_abi.h", "device_lanes.h", "device_tasks.h"}) {
      out_.paste(kernel_header(header));
    }
    paste_routines(out_, schedule_);
    if (!device_.divided.empty()) {
      out_.paste(kernel_header("device_grid.h"));
    }
    out_.line("");
    out_.line("// The loop. Line numbers are those of its source.");
    out_.line("");
    out_.open("struct Frame : lf::Launch");
    for (const int slot : device_.slots) {
      out_.line("lf::Array array{};", slot);
    }
    out_.close(";");
    out_.line("");
  }

  [[nodiscard]] std::string_view type_of(int slot) const {
    return c_type(schedule_.slots[slot].dtype);
  }

  void open_task(const std::string& name) {
    out_.open("LF_DEVICE void run_{}(const Frame& frame, lf::Part part, lf::Team team)", name);
  }

  void open_kernel(const std::string& name, int64_t threads) {
    out_.line("extern \"C\" __global__ void __launch_bounds__({})", threads);
    out_.open("{}(const Frame __grid_constant__ frame)", name);
  }

  void close_function() {
    out_.close();
    out_.line("");
  }

  void emit_phase(Phase phase) {
    const bool is_step = phase == Phase::Step;
    for (const DeviceTask& task : device_.in(phase)) {
      if (task.kind == Kind::Host) {
        out_.line("// {} is a host call.", task.name);
        out_.line("");
        continue;
      }
      const Task& work = schedule_.in(phase)[task.index];
      if (const auto* routine = std::get_if<RoutineCall>(&work)) {
        open_task(task.name);
        emit_routine(out_, schedule_, *routine, Dialect::Cuda);
        close_function();
        continue;
      }
      if (const auto* nest = std::get_if<Nest>(&work)) {
        emit_nest_task(task, *nest);
        continue;
      }
      const auto& call = std::get<ProductCall>(work);
      emit_product(task, call.origin, is_step);
      if (is_step && !device_.divided.empty()) {
        emit_divided_product(task, call);
      }
    }
    switch (is_step ? device_.recurrence : Recurrence::General) {
      case Recurrence::General:
        emit_kernel_per_task(phase);
        break;
      case Recurrence::PerElement:
        emit_per_element();
        break;
      case Recurrence::BlockResident:
        emit_resident();
        break;
    }
    if (is_step && !device_.divided.empty()) {
      emit_cooperative();
    }
  }

  void emit_nest_task(const DeviceTask& task, const Nest& nest) {
    open_task(task.name);
    if (task.kind == Kind::Nest) {
      emit_device_nest(out_, NestWalk(schedule_, nest), task.map);
    }
    for (const Store& store : nest.stores) {
      const Slot& slot = schedule_.slots[store.target.slot];
      if (task.kind == Kind::Clears && store.clears) {
        out_.line("lf::fill(frame.array{}, {}, {}, part, team);", store.target.slot, slot.elements,
                  identity(store.combine, slot.dtype, Dialect::Cuda));
      }
    }
    close_function();
  }

  void emit_product(const DeviceTask& task, const Origin& origin, bool is_step) {
    const lf::Product& p = task.product;
    if (task.kind == Kind::Cublas) {
      out_.line("// {} is cuBLAS's: the product at line {}.", task.name, origin.line);
      out_.line("");
      return;
    }
    open_task(task.name);
    declare_product(out_, schedule_, {p, origin}, "constexpr");
    const std::string b = is_step && device_.kept.contains(p.b.array)
                              ? text("lf::in_shared_memory({})", device_.kept.at(p.b.array).offset)
                              : text("frame.array{}", p.b.array);
    if (p.mode == lf::ProductMode::Pack) {
      out_.line("lf::pack<{}>(product, {}, frame.array{}, team);", type_of(p.c.array), b,
                p.c.array);
    } else {
      out_.line("lf::multiply<{}>(product, frame.array{}, {}, frame.array{}, part, team);",
                type_of(p.c.array), p.a.array, b, p.c.array);
    }
    close_function();
  }

  void emit_divided_product(const DeviceTask& task, const ProductCall& call) {
    const lf::Product& p = call.product;
    const DividedWeight& weight = device_.divided.at(p.b.array);
    out_.open("LF_DEVICE void run_{}_divided(const Frame& frame, lf::Part part, lf::Team)",
              task.name);
    declare_product(out_, schedule_, call, "constexpr");
    out_.line("const lf::Array kept = lf::in_shared_memory({});", weight.offset);
    out_.line("lf::multiply_columns<{}>(product, frame.array{}, kept, frame.array{}, part, {});",
              type_of(p.c.array), p.a.array, p.c.array, weight.columns);
    close_function();
  }

  void emit_kernel_per_task(Phase phase) {
    for (const DeviceTask& task : device_.in(phase)) {
      if (task.kind != Kind::Cublas && task.kind != Kind::Host) {
        open_kernel(task.name, kBlockThreads);
        out_.line("run_{}(frame, frame.part, lf::this_grid());", task.name);
        close_function();
      }
    }
  }

  void open_steps() {
    out_.open("for (lf::Index t = frame.part.steps.first; t < frame.part.steps.last; ++t)");
  }

  void emit_per_element() {
    open_kernel(kPerElementKernel, kBlockThreads);
    open_steps();
    out_.line("run_{}(frame, {lf::only(t), frame.part.rows}, lf::this_grid());",
              device_.in(Phase::Step)[0].name);
    out_.close();
    close_function();
  }

  void emit_resident() {
    open_kernel(kResidentKernel, device_.resident_threads);
    out_.line("const lf::Team team = lf::this_block();");
    for (const auto& [slot, place] : device_.kept) {
      out_.line("lf::copy_elements<{}>(lf::in_shared_memory({}), frame.array{}, {}, team);",
                type_of(slot), place.offset, slot, place.elements);
    }
    open_steps();
    out_.line("const lf::Part part{lf::only(t), lf::only(blockIdx.x)};");
    for (const DeviceTask& task : device_.in(Phase::Step)) {
      out_.line("__syncthreads();");
      out_.line("run_{}(frame, part, team);", task.name);
    }
    out_.close();
    close_function();
  }

  void emit_cooperative() {
    open_kernel(kCooperativeKernel, kBlockThreads);
    for (const auto& [slot, weight] : device_.divided) {
      out_.line("lf::keep_columns<{}>(lf::in_shared_memory({}), frame.array{}, {}, {}, {});",
                type_of(slot), weight.offset, slot, weight.k, weight.n, weight.columns);
    }
    out_.line("lf::GridBarrier barrier{frame.arrivals};");
    open_steps();
    out_.line("const lf::Part part{lf::only(t), frame.part.rows};");
    for (const DeviceTask& task : device_.in(Phase::Step)) {
      const bool is_product = task.kind == Kind::Product || task.kind == Kind::Cublas;
      out_.line("barrier.wait();");
      out_.line("run_{}{}(frame, part, lf::this_grid());", task.name, is_product ? "_divided" : "");
    }
    out_.close();
    close_function();
  }

  void emit_row_sum(const DeviceTask& task) {
    const Slot& slot = schedule_.slots[task.index];
    open_kernel(task.name, kBlockThreads);
    out_.line("lf::add_rows<{}>(frame.array{}, frame.array{}, {}, frame.part.rows, {});",
              type_of(task.index), slot.link, task.index, slot.elements, "lf::this_grid()");
    close_function();
  }

  const Schedule& schedule_;
  const DeviceSchedule& device_;
  Writer out_;
};

}  // namespace

std::string emit_device(const Schedule& schedule, const DeviceSchedule& device) {
  return DeviceEmitter(schedule, device).run();
}

}  // namespace loopfuse
