// Each task becomes a device function that any team of threads can run on any part of the steps and
// rows. The ways to run the recurrence differ only in the kernel that calls those functions.

#include "codegen/emit_device.h"

#include <algorithm>
#include <map>

#include "codegen/embedded.h"
#include "codegen/emit.h"
#include "codegen/emit_nest.h"
#include "codegen/spelling.h"
#include "cuda/gemm.h"

namespace loopfuse {
namespace {

// Estimates, not measurements: past these, one block should be slower than a launch per task.
constexpr int64_t kMostResidentMultiplies = 1 << 17;
constexpr int64_t kMostResidentElements = 1 << 14;

/// On a GPU, packed weights are plain row-major matrices.
lf::Product with_dense_packing(lf::Product p) {
  if (p.mode == lf::ProductMode::Packed) {
    p.b = {p.b.array, 0, p.k * p.n, p.n, 1};
  }
  return p;
}

ThreadMap map_product(const lf::Product& p) {
  return {.spreads_steps = p.mode != lf::ProductMode::Add && p.mode != lf::ProductMode::Sum,
          .spreads_rows = p.mode != lf::ProductMode::Sum,
          .items = p.batch * (p.mode == lf::ProductMode::Pack ? p.k : p.m) * p.n};
}

bool may_fault(const Graph& graph, const Nest& nest) {
  return std::ranges::any_of(nest.nodes, [&](Id id) {
    return graph[id].op == Op::CheckIndex || divides_integers(graph[id]);
  });
}

class DeviceEmitter {
 public:
  DeviceEmitter(const Schedule& schedule, DeviceLimits limits)
      : schedule_(schedule), is_resident_(fits_one_block()) {
    if (is_resident_) {
      place_weights(limits.shared_bytes);
    } else {
      divide_weights(limits);
    }
    emit_prelude();
    for (int phase = 0; phase < count_of(schedule.tasks); ++phase) {
      emit_phase(static_cast<Phase>(phase));
    }
    emit_row_sums();
    code_.source = std::move(out_).take();
  }

  DeviceCode take() && { return std::move(code_); }

 private:
  /// Whether a row's step is small, and writes nothing that rows share.
  [[nodiscard]] bool fits_one_block() const {
    int64_t multiplies = 0;
    for (const Task& task : schedule_.in(Phase::Step)) {
      if (const auto* call = std::get_if<ProductCall>(&task)) {
        const lf::Product& p = call->product;
        multiplies += p.batch * p.m * p.n * p.k;
        if (!map_product(p).spreads_rows) {
          return false;
        }
      } else if (const Nest& nest = std::get<Nest>(task);
                 element_count(nest.domain) > kMostResidentElements ||
                 !thread_map_of(schedule_, nest).spreads_rows) {
        return false;
      }
    }
    return multiplies <= kMostResidentMultiplies;
  }

  /// Weights that do not fit stay in global memory.
  void place_weights(int64_t shared_limit) {
    for (const Task& task : schedule_.in(Phase::Step)) {
      const auto* call = std::get_if<ProductCall>(&task);
      if (call == nullptr || call->product.mode != lf::ProductMode::Packed) {
        continue;
      }
      const lf::Product& p = call->product;
      const int64_t elements = p.batch * p.k * p.n;
      const int64_t bytes = round_up(elements * p.element_bytes, sizeof(double));
      if (!kept_.contains(p.b.array) && code_.shared_bytes + bytes <= shared_limit) {
        kept_[p.b.array] = {code_.shared_bytes, elements};
        code_.shared_bytes += bytes;
      }
    }
  }

  /// Deals the columns of the step's weights out among the processors, if all of them fit.
  void divide_weights(DeviceLimits limits) {
    std::map<int, DividedWeight> weights;
    int64_t bytes = 0;
    for (const Task& task : schedule_.in(Phase::Step)) {
      const auto* call = std::get_if<ProductCall>(&task);
      if (call == nullptr) {
        continue;
      }
      const lf::Product& p = call->product;
      if (p.mode != lf::ProductMode::Packed || p.batch * p.m != 1) {
        return;
      }
      const int64_t columns = ceil_div(p.n, limits.processors);
      if (weights.try_emplace(p.b.array, DividedWeight{bytes, p.k, p.n, columns}).second) {
        bytes += round_up(columns * p.k * p.element_bytes, sizeof(double));
      }
    }
    if (bytes <= limits.shared_bytes) {
      divided_ = std::move(weights);
      code_.shared_bytes = bytes;
    }
  }

  void emit_prelude() {
    for (const std::string_view header :
         {"abi.h", "device_abi.h", "device_lanes.h", "device_tasks.h"}) {
      out_.paste(kernel_header(header));
    }
    if (!divided_.empty()) {
      out_.paste(kernel_header("device_grid.h"));
    }
    out_.line("");
    out_.line("// The loop. Line numbers are those of its source.");
    out_.line("");
    out_.open("struct Frame : lf::Launch");
    for (int slot = 0; slot < count_of(schedule_.slots); ++slot) {
      if (schedule_.slots[slot].used) {
        code_.slots.push_back(slot);
        out_.line("lf::Array array{};", slot);
      }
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

  void emit_kernel(const DeviceTask& task) {
    open_kernel(task.name, kBlockThreads);
    out_.line("run_{}(frame, frame.part, lf::this_grid());", task.name);
    close_function();
  }

  /// A task of its own, since the threads that clear a target are not those that add into it.
  DeviceTask emit_clears(const Nest& nest, const std::string& name) {
    DeviceTask task{.name = name};
    open_task(name);
    for (const Store& store : nest.stores) {
      if (const Slot& slot = schedule_.slots[store.target.slot]; store.clears) {
        out_.line("lf::fill(frame.array{}, {}, {}, part, team);", store.target.slot, slot.elements,
                  identity(store.combine, slot.dtype, Dialect::Cuda));
        task.map.items = std::max(task.map.items, slot.elements);
      }
    }
    close_function();
    return task;
  }

  void emit_divided_product(const ProductCall& call, const std::string& name) {
    const lf::Product& p = call.product;
    const DividedWeight& weight = divided_.at(p.b.array);
    out_.open("LF_DEVICE void run_{}(const Frame& frame, lf::Part part, lf::Team)", name);
    declare_product(out_, call, "constexpr");
    out_.line("const lf::Array kept = lf::in_shared_memory({});", weight.offset);
    out_.line("lf::multiply_columns<{}>(product, frame.array{}, kept, frame.array{}, part, {});",
              type_of(p.c.array), p.a.array, p.c.array, weight.columns);
    close_function();
  }

  DeviceTask emit_product(const ProductCall& call, const std::string& name, bool in_block) {
    const lf::Product p = with_dense_packing(call.product);
    if (!in_block && p.mode != lf::ProductMode::Pack && cuda::suits_cublas(p)) {
      out_.line("// {} is cuBLAS's: the product at line {}.", name, call.origin.line);
      out_.line("");
      return {.name = name, .product = p};
    }
    open_task(name);
    declare_product(out_, {p, call.origin}, "constexpr");
    const std::string b = in_block && kept_.contains(p.b.array)
                              ? text("lf::in_shared_memory({})", kept_[p.b.array].offset)
                              : text("frame.array{}", p.b.array);
    if (p.mode == lf::ProductMode::Pack) {
      out_.line("lf::pack<{}>(product, {}, frame.array{}, team);", type_of(p.c.array), b,
                p.c.array);
    } else {
      out_.line("lf::multiply<{}>(product, frame.array{}, {}, frame.array{}, part, team);",
                type_of(p.c.array), p.a.array, b, p.c.array);
    }
    close_function();
    return {.name = name, .map = map_product(p)};
  }

  void emit_phase(Phase phase) {
    std::vector<DeviceTask>& tasks = code_.tasks[static_cast<size_t>(phase)];
    const bool in_block = phase == Phase::Step && is_resident_;
    const bool in_grid = phase == Phase::Step && !divided_.empty();
    std::map<std::string, std::string> grid_versions;
    for (int i = 0; i < count_of(schedule_.in(phase)); ++i) {
      const std::string name = task_name(phase, i);
      if (const auto* call = std::get_if<ProductCall>(&schedule_.in(phase)[i])) {
        tasks.push_back(emit_product(*call, name, in_block));
        if (in_grid) {
          emit_divided_product(*call, grid_versions[name] = name + "_divided");
        }
        continue;
      }
      const Nest& nest = std::get<Nest>(schedule_.in(phase)[i]);
      if (std::ranges::any_of(nest.stores, &Store::clears)) {
        tasks.push_back(emit_clears(nest, name + "_clear"));
      }
      tasks.push_back({.name = name, .map = thread_map_of(schedule_, nest)});
      open_task(name);
      emit_device_nest(out_, schedule_, nest, tasks.back().map);
      close_function();
      code_.may_fault = code_.may_fault || may_fault(schedule_.loop.graph, nest);
    }
    if (phase == Phase::Step && tasks.size() == 1 && tasks[0].map.keeps_to_itself) {
      tasks = {emit_per_element(tasks[0])};
    } else if (in_block && !tasks.empty()) {
      tasks = {emit_resident(tasks)};
    } else {
      for (const DeviceTask& task : tasks) {
        if (!task.product) {
          emit_kernel(task);
        }
      }
    }
    if (in_grid) {
      code_.cooperative = emit_cooperative(tasks, grid_versions);
    }
  }

  void open_steps() {
    out_.open("for (lf::Index t = frame.part.steps.first; t < frame.part.steps.last; ++t)");
  }

  DeviceTask emit_per_element(const DeviceTask& step) {
    DeviceTask kernel{.name = "steps_per_element", .map = step.map};
    kernel.map.spreads_steps = false;
    code_.recurrence = Recurrence::PerElement;
    open_kernel(kernel.name, kBlockThreads);
    open_steps();
    out_.line("run_{}(frame, {lf::only(t), frame.part.rows}, lf::this_grid());", step.name);
    out_.close();
    close_function();
    return kernel;
  }

  DeviceTask emit_resident(const std::vector<DeviceTask>& step) {
    DeviceTask kernel{.name = "steps_in_block"};
    code_.recurrence = Recurrence::BlockResident;
    for (const DeviceTask& task : step) {
      const int64_t wanted = round_up(task.map.threads(1, 1), kWarpThreads);
      code_.resident_threads = std::clamp(wanted, code_.resident_threads, kMostResidentThreads);
    }
    open_kernel(kernel.name, code_.resident_threads);
    out_.line("const lf::Team team = lf::this_block();");
    for (const auto& [slot, place] : kept_) {
      out_.line("lf::copy_elements<{}>(lf::in_shared_memory({}), frame.array{}, {}, team);",
                type_of(slot), place.offset, slot, place.elements);
    }
    open_steps();
    out_.line("const lf::Part part{lf::only(t), lf::only(blockIdx.x)};");
    for (const DeviceTask& task : step) {
      out_.line("__syncthreads();");
      out_.line("run_{}(frame, part, team);", task.name);
    }
    out_.close();
    close_function();
    return kernel;
  }

  /// `versions` names the functions that stand in for the step's products.
  DeviceTask emit_cooperative(const std::vector<DeviceTask>& step,
                              const std::map<std::string, std::string>& versions) {
    DeviceTask kernel{.name = "steps_in_grid"};
    open_kernel(kernel.name, kBlockThreads);
    for (const auto& [slot, weight] : divided_) {
      out_.line("lf::keep_columns<{}>(lf::in_shared_memory({}), frame.array{}, {}, {}, {});",
                type_of(slot), weight.offset, slot, weight.k, weight.n, weight.columns);
    }
    out_.line("lf::GridBarrier barrier{frame.arrivals};");
    open_steps();
    out_.line("const lf::Part part{lf::only(t), frame.part.rows};");
    for (const DeviceTask& task : step) {
      out_.line("barrier.wait();");
      out_.line("run_{}(frame, part, lf::this_grid());",
                versions.contains(task.name) ? versions.at(task.name) : task.name);
    }
    out_.close();
    close_function();
    return kernel;
  }

  void emit_row_sums() {
    for (const int index : code_.slots) {
      if (const Slot& slot = schedule_.slots[index]; has_copy_per_row(slot)) {
        const DeviceTask task{.name = text("total_{}", slot.link),
                              .map = {.spreads_rows = false, .items = slot.elements}};
        open_kernel(task.name, kBlockThreads);
        out_.line("lf::add_rows<{}>(frame.array{}, frame.array{}, {}, frame.part.rows, {});",
                  type_of(index), slot.link, index, slot.elements, "lf::this_grid()");
        close_function();
        code_.row_sums.push_back(task);
      }
    }
  }

  struct KeptWeight {
    int64_t offset;  // in bytes of shared memory
    int64_t elements;
  };

  struct DividedWeight {
    int64_t offset;  // likewise
    int64_t k, n;
    int64_t columns;  // for each block
  };

  const Schedule& schedule_;
  bool is_resident_;
  std::map<int, KeptWeight> kept_;  // by slot
  std::map<int, DividedWeight> divided_;
  Writer out_;
  DeviceCode code_;
};

}  // namespace

DeviceCode emit_device(const Schedule& schedule, DeviceLimits limits) {
  return DeviceEmitter(schedule, limits).take();
}

}  // namespace loopfuse
