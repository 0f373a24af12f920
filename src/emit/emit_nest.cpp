#include "emit/emit_nest.h"

#include <algorithm>

#include "emit/emit_statements.h"
#include "emit/spelling.h"

namespace loopfuse {
namespace {

class NestEmitter {
 public:
  NestEmitter(Writer& out, const NestWalk& walk, Phase phase)
      : out_(out), walk_(walk), phase_(phase), schedule_(walk.schedule()), nest_(walk.nest()) {}

  void run(const std::string& name) {
    is_shared_ = walk_.is_divided_among_threads();
    if (!is_shared_) {
      open_function(name, "");
      emit_clears();
      emit_loops();
      out_.close_to(0);
      out_.line("");
      return;
    }
    open_function(name + "_part", ", lf::Member member");
    out_.line("const lf::Portion part = lf::portion_of({}, {}, member);", extent(0),
              any_folds_together(0) ? "V::count" : step_of(0));
    emit_loops();
    out_.close_to(0);
    out_.line("");
    const bool is_cleared =
        std::ranges::any_of(nest_.stores, [&](const Store& store) { return clears(store); });
    if (is_cleared) {
      open_function(name, "");
      emit_clears();
      out_.close_to(1);
    } else {
      out_.open("static void {}(const lf::Frame& frame, lf::Steps steps)", name);
    }
    const bool has_sizes = is_cleared && !takes_many_steps(phase_);
    if (!schedule_.extent_slots.empty() && !has_sizes) {
      out_.line("const lf::Index t = steps.first;");
      declare_sizes(out_, schedule_);
    }
    const int64_t elements = element_count(nest_.domain);
    out_.line("frame.share(frame, {}_part, steps, {}LL * {});", name,
              operations_of(nest_) / elements, size(elements));
    out_.close();
    out_.line("");
  }

 private:
  [[nodiscard]] std::string size(int64_t number) const { return spell_size(schedule_, number); }
  [[nodiscard]] std::string extent(int axis) const { return size(walk_.extent(axis)); }

  /// Opens a function and its loops over steps and rows.
  void open_function(const std::string& name, std::string_view more_parameters) {
    constexpr int kMostInlined = 64;  // statements, beyond which inlining only slows the build
    constexpr int kMostInlinedArrays = 20;
    if (count_of(nest_.nodes) > kMostInlined || count_of(walk_.slots()) > kMostInlinedArrays) {
      out_.line("[[gnu::noinline]]");
    }
    out_.open("static void {}(const lf::Frame& frame, lf::Steps steps{})", name, more_parameters);
    out_.line("using V = lf::Lanes<{}>;", walk_.width());
    for (const int slot : walk_.slots()) {
      out_.line("const lf::Array array{} = frame.arrays[{}];", slot, slot);
    }
    if (takes_many_steps(phase_)) {
      out_.open("for (lf::Index t = steps.first; t < steps.last; ++t)");
    } else {
      out_.line("const lf::Index t = steps.first;");
    }
    declare_sizes(out_, schedule_);
    out_.open("for (lf::Index row = 0, rows = frame.rows; row < rows; ++row)");
    declare_pointers(out_, walk_);
  }

  [[nodiscard]] bool clears(const Store& store) const {
    return store.clears && !walk_.replaces_target(store);
  }

  void emit_clears() {
    for (const Store& store : nest_.stores) {
      if (const Slot& slot = schedule_.slots[store.target.slot]; clears(store)) {
        out_.line("V::fill({}, {}, {});", pointer_to(walk_, store.target.slot), size(slot.elements),
                  identity(store.combine, slot.dtype, Dialect::Cpu));
      }
    }
  }

  [[nodiscard]] bool any_folds_together(int axis) const {
    return std::ranges::any_of(
        nest_.stores, [&](const Store& store) { return walk_.folds_together(store, axis); });
  }

  [[nodiscard]] bool takes_several() const { return walk_.at_once() > 1; }

  /// By how much the counter of a loop grows in one iteration.
  [[nodiscard]] std::string unit_of(int axis) const {
    return axis == walk_.lane_axis() ? "V::count" : "1";
  }

  [[nodiscard]] std::string step_of(int axis) const {
    return axis == walk_.widened_axis() ? text("{} * {}", walk_.at_once(), unit_of(axis))
                                        : unit_of(axis);
  }

  void open_loop(int axis) {
    const bool is_divided = is_shared_ && axis == 0;
    const bool is_widened = axis == walk_.widened_axis();
    out_.open("for (lf::Index {0} = {1}; {0} < {2}; {0} += {3})",
              is_widened ? "first" : text("i{}", axis), is_divided ? "part.first" : "0",
              is_divided ? "part.last" : extent(axis), step_of(axis));
    if (axis == walk_.lane_axis() && !is_widened) {
      declare_lanes_in_use();
    }
  }

  void declare_lanes_in_use() {
    if (walk_.has_partial_vector()) {
      out_.line("const lf::Index n = V::in_use(i{}, {});", walk_.lane_axis(),
                extent(walk_.lane_axis()));
    }
  }

  /// Has `emit_body` write the code for one iteration, and repeats it for those taken at once.
  template <class Body>
  void for_each_at_once(Body emit_body) {
    if (!takes_several()) {
      emit_body();
      return;
    }
    const int axis = walk_.widened_axis();
    out_.line("#pragma GCC unroll {}", walk_.at_once());
    out_.open("for (int j = 0; j < {}; ++j)", walk_.at_once());
    out_.line("const lf::Index i{} = first + j * {};", axis, unit_of(axis));
    out_.line("if (lf::is_past<{}, {}>(i{}, {})) break;", walk_.at_once(), unit_of(axis), axis,
              extent(axis));
    if (axis == walk_.lane_axis()) {
      declare_lanes_in_use();
    }
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      if (walk_.held_from(nest_.stores[i]) >= 0) {
        out_.line("auto& running{0} = several{0}.vectors[j];", i);
      }
    }
    emit_body();
    out_.close();
  }

  void declare_running(const Store& store, int number) {
    const DType dtype = schedule_.loop.graph[store.value].dtype;
    const std::string start = text("V::splat({})", identity(store.combine, dtype, Dialect::Cpu));
    if (takes_several()) {
      out_.line("auto several{} = lf::several<{}>({});", number, walk_.at_once(), start);
    } else {
      out_.line("auto running{} = {};", number, start);
    }
  }

  void emit_loops() {
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      if (const Store& store = nest_.stores[i]; walk_.adds_in_runs(store)) {
        out_.line("lf::Run<V::Of<{}>> run{};", c_type(schedule_.slots[store.target.slot].dtype), i);
      }
    }
    emit_loop(0);
  }

  void emit_loop(int axis) {
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      const Store& store = nest_.stores[i];
      if (walk_.held_from(store) == axis) {
        declare_running(store, i);
      } else if (walk_.folds_together(store, axis)) {
        const DType dtype = schedule_.loop.graph[store.value].dtype;
        out_.line("V::Of<{}> unfolded{}[V::count];", c_type(dtype), i);
      }
    }
    open_loop(axis);
    if (axis < walk_.innermost()) {
      emit_loop(axis + 1);
    } else {
      for_each_at_once([&] { emit_statements(out_, walk_); });
    }
    out_.close();
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      if (walk_.held_from(nest_.stores[i]) == axis) {
        emit_release(nest_.stores[i], i, axis);
      }
    }
  }

  /// Moves a running value to memory, after loop number `axis`.
  void emit_release(const Store& store, int number, int axis) {
    const Access target = walk_.target_of(store);
    const std::string place = address_of(walk_, target, /*next_step=*/false, axis);
    const std::string_view combine = spelling(store.combine);
    const std::string_view into_target =
        spelling(walk_.replaces_target(store) ? Combine::Assign : store.combine);
    if (lane_stride(target) != 0) {
      const int lane_axis = walk_.lane_axis();
      const std::string lanes = axis > lane_axis ? std::string(lanes_of(walk_)) : extent(lane_axis);
      for_each_at_once([&] {
        out_.line("V::store<{}>({}, {}, {}, running{});", into_target, place,
                  size(lane_stride(target)), lanes, number);
      });
      return;
    }
    const std::string running = takes_several()
                                    ? text("lf::combined<{}>(several{})", combine, number)
                                    : text("running{}", number);
    if (axis > 0 && walk_.folds_together(store, axis - 1)) {
      out_.line("V::reduce_together<{}, {}>({}, {}, i{}, {}, unfolded{}, {});", combine,
                into_target, place, size(walk_.stride_along(target, axis - 1)), axis - 1,
                extent(axis - 1), number, running);
    } else {
      out_.line("V::reduce<{}, {}>({}, {});", combine, into_target, place, running);
    }
  }

  Writer& out_;
  const NestWalk& walk_;
  Phase phase_;
  const Schedule& schedule_;
  const Nest& nest_;
  bool is_shared_ = false;  // whether a team of CPU threads divides the outermost loop
};

}  // namespace

void emit_cpu_nest(Writer& out, const NestWalk& walk, Phase phase, const std::string& name) {
  NestEmitter(out, walk, phase).run(name);
}

}  // namespace loopfuse
