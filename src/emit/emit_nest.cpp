#include "emit/emit_nest.h"

#include <algorithm>

#include "emit/emit_statements.h"
#include "emit/spelling.h"

namespace loopfuse {
namespace {

class NestEmitter {
 public:
  NestEmitter(Writer& out, const NestWalk& walk)
      : out_(out), walk_(walk), schedule_(walk.schedule()), nest_(walk.nest()) {}

  void run(const std::string& name) {
    is_shared_ = walk_.is_divided_among_threads();
    if (!is_shared_) {
      open_function(name, "");
      emit_clears();
      emit_loop(0);
      out_.close_to(0);
      out_.line("");
      return;
    }
    open_function(name + "_part", ", lf::Member member");
    const bool by_vectors = walk_.lane_axis() == 0 || any_folds_together(0);
    out_.line("const lf::Portion part = lf::portion_of({}, {}, member);", extent(0),
              by_vectors ? "V::count" : "1");
    emit_loop(0);
    out_.close_to(0);
    out_.line("");
    if (std::ranges::any_of(nest_.stores, &Store::clears)) {
      open_function(name, "");
      emit_clears();
      out_.close_to(1);
    } else {
      out_.open("static void {}(const lf::Frame& frame, lf::Steps steps)", name);
    }
    if (!schedule_.extent_slots.empty()) {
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
    out_.open("static void {}(const lf::Frame& frame, lf::Steps steps{})", name, more_parameters);
    out_.line("using V = lf::Lanes<{}>;", walk_.width());
    for (const int slot : walk_.slots()) {
      out_.line("const lf::Array array{} = frame.arrays[{}];", slot, slot);
    }
    out_.open("for (lf::Index t = steps.first; t < steps.last; ++t)");
    declare_sizes(out_, schedule_);
    out_.open("for (lf::Index row = 0, rows = frame.rows; row < rows; ++row)");
    declare_pointers(out_, walk_);
  }

  void emit_clears() {
    for (const Store& store : nest_.stores) {
      if (const Slot& slot = schedule_.slots[store.target.slot]; store.clears) {
        out_.line("V::fill({}, {}, {});", pointer_to(walk_, store.target.slot), size(slot.elements),
                  identity(store.combine, slot.dtype, Dialect::Cpu));
      }
    }
  }

  [[nodiscard]] bool any_folds_together(int axis) const {
    return std::ranges::any_of(
        nest_.stores, [&](const Store& store) { return walk_.folds_together(store, axis); });
  }

  void open_loop(int axis) {
    const bool is_divided = is_shared_ && axis == 0;
    out_.open("for (lf::Index i{0} = {1}; i{0} < {2}; i{0} += {3})", axis,
              is_divided ? "part.first" : "0", is_divided ? "part.last" : extent(axis),
              axis == walk_.lane_axis() ? "V::count" : "1");
  }

  void emit_loop(int axis) {
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      const Store& store = nest_.stores[i];
      const DType dtype = schedule_.loop.graph[store.value].dtype;
      if (walk_.held_from(store) == axis) {
        out_.line("auto running{} = V::splat({});", i,
                  identity(store.combine, dtype, Dialect::Cpu));
      } else if (walk_.folds_together(store, axis)) {
        out_.line("V::Of<{}> unfolded{}[V::count];", c_type(dtype), i);
      }
    }
    open_loop(axis);
    if (axis == walk_.lane_axis() && walk_.has_partial_vector()) {
      out_.line("const lf::Index n = lf::min(V::count, {} - i{});", extent(axis), axis);
    }
    if (axis < walk_.innermost()) {
      emit_loop(axis + 1);
    } else {
      emit_statements(out_, walk_);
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
    if (lane_stride(target) != 0) {
      const int lane_axis = walk_.lane_axis();
      const std::string lanes = axis > lane_axis ? std::string(lanes_of(walk_)) : extent(lane_axis);
      out_.line("V::store<{}>({}, {}, {}, running{});", combine, place, size(lane_stride(target)),
                lanes, number);
    } else if (axis > 0 && walk_.folds_together(store, axis - 1)) {
      out_.line("V::reduce_together<{0}>({1}, {2}, i{3}, {4}, unfolded{5}, running{5});", combine,
                place, size(walk_.stride_along(target, axis - 1)), axis - 1, extent(axis - 1),
                number);
    } else {
      out_.line("V::reduce<{}>({}, running{});", combine, place, number);
    }
  }

  Writer& out_;
  const NestWalk& walk_;
  const Schedule& schedule_;
  const Nest& nest_;
  bool is_shared_ = false;  // whether a team of CPU threads divides the outermost loop
};

}  // namespace

void emit_cpu_nest(Writer& out, const NestWalk& walk, const std::string& name) {
  NestEmitter(out, walk).run(name);
}

}  // namespace loopfuse
