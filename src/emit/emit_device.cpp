// Each task becomes a device function that any team of threads can run on any part of the steps and
// rows. The ways to run the recurrence differ only in the kernel that calls those functions.

#include "emit/emit_device.h"

#include <sstream>

#include "emit/embedded.h"
#include "emit/emit_device_nest.h"
#include "emit/emit_resident.h"
#include "emit/emit_routine.h"
#include "emit/spelling.h"
#include "schedule/held_weights.h"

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
    paste_routines(out_, schedule_, Dialect::Cuda);
    if (device_.residence) {
      out_.paste(kernel_header("device_crew.h"));
      out_.paste(kernel_header("device_weights.h"));
    }
    out_.line("");
    out_.line("// The loop. Line numbers are those of its source.");
    std::istringstream listing(print(device_));
    for (std::string line; std::getline(listing, line);) {
      out_.line("//   {}", line);
    }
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

  void open_task(const std::string& name, Phase phase) {
    out_.line("template <class Arrays, class Team>");
    out_.open("LF_DEVICE void run_{}(const Arrays& frame, lf::Part part, Team team)", name);
    declare_device_sizes(out_, schedule_, phase, "part.steps.first");
  }

  /// One that `fills_processor` may take so many registers that no other block fits beside it.
  void open_kernel(const std::string& name, int64_t threads, bool fills_processor,
                   std::string_view frame = "Frame") {
    out_.line("extern \"C\" __global__ void __launch_bounds__({}{})", threads,
              fills_processor ? ", 1" : "");
    out_.open("{}(const {} __grid_constant__ frame)", name, frame);
  }

  void close_function() {
    out_.close();
    out_.line("");
  }

  void emit_own_kernel(const std::string& name, bool fills_processor = false) {
    open_kernel(name, kBlockThreads, fills_processor);
    out_.line("run_{}(frame, frame.part, lf::this_grid());", name);
    close_function();
  }

  void emit_phase(Phase phase) {
    const bool is_step = phase == Phase::Step;
    if (is_step && device_.is_per_element) {
      open_task(kPerElementKernel, phase);
      emit_steps_per_element(out_, schedule_, device_.in(phase)[0]);
      close_function();
      emit_own_kernel(kPerElementKernel, /*fills_processor=*/true);
      return;
    }
    for (const DeviceTask& task : device_.in(phase)) {
      if (task.kind == Kind::Host) {
        out_.line("// {} is a host call.", task.name);
        out_.line("");
        continue;
      }
      const bool is_launched = !task.by_cublas && (!is_step || device_.has_step_kernels);
      if (is_launched || (is_step && device_.residence && !has_holdable_weight(task))) {
        emit_task(phase, task);
      }
      if (is_launched) {
        emit_own_kernel(task.name);
      }
    }
    if (const std::optional<Residence>& residence = device_.residence; is_step && residence) {
      emit_resident_frame(out_, schedule_, device_);
      open_kernel(kernel_name(*residence), residence->threads, /*fills_processor=*/true,
                  "Resident");
      emit_resident_steps(out_, schedule_, device_);
      close_function();
    }
  }

  void emit_task(Phase phase, const DeviceTask& task) {
    const Task& work = schedule_.in(phase)[task.index];
    open_task(task.name, phase);
    if (const auto* call = std::get_if<ProductCall>(&work)) {
      emit_product(task, *call);
    } else if (const auto* routine = std::get_if<RoutineCall>(&work)) {
      emit_routine(out_, schedule_, *routine, Dialect::Cuda);
    } else if (task.kind == Kind::Nest) {
      emit_device_nest(out_, schedule_, phase, task);
    } else {
      emit_clears(std::get<Nest>(work));
    }
    close_function();
  }

  void emit_clears(const Nest& nest) {
    for (const Store& store : nest.stores) {
      if (const Slot& slot = schedule_.slots[store.target.slot]; store.clears) {
        out_.line("lf::fill(frame.array{}, {}, {}, part, team);", store.target.slot,
                  spell_size(schedule_, slot.elements),
                  identity(store.combine, slot.dtype, Dialect::Cuda));
      }
    }
  }

  void emit_product(const DeviceTask& task, ProductCall call) {
    const lf::Product& p = call.product = task.product;
    declare_product(out_, schedule_, call, task.sized ? "const" : "constexpr");
    if (p.mode == lf::ProductMode::Pack) {
      out_.line("lf::pack<{}>(product, frame.array{}, frame.array{}, team);", type_of(p.c.array),
                p.b.array, p.c.array);
    } else {
      out_.line("using V = lf::Lanes<{}>;", task.map.lanes);
      out_.line(
          "lf::multiply<{}, V>(product, frame.array{}, frame.array{}, frame.array{}, part, team);",
          type_of(p.c.array), p.a.array, p.b.array, p.c.array);
    }
  }

  void emit_row_sum(const DeviceTask& task) {
    const Slot& slot = schedule_.slots[task.index];
    open_kernel(task.name, kBlockThreads, /*fills_processor=*/false);
    declare_device_sizes(out_, schedule_, Phase::Finish, "0");
    out_.line("using V = lf::Lanes<{}>;", task.map.lanes);
    out_.line("lf::add_rows<{}, V>(frame.array{}, frame.array{}, {}, frame.part.rows, {});",
              type_of(task.index), slot.link, task.index, spell_size(schedule_, slot.elements),
              "lf::this_grid()");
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
