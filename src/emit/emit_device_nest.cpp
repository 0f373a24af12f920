#include "emit/emit_device_nest.h"

#include <algorithm>

#include "emit/emit_statements.h"
#include "emit/spelling.h"

namespace loopfuse {
namespace {

class DeviceNestEmitter {
 public:
  DeviceNestEmitter(Writer& out, const Schedule& schedule, Phase phase, const DeviceTask& task)
      : out_(out),
        schedule_(schedule),
        phase_(phase),
        nest_(std::get<Nest>(schedule.in(phase)[task.index])),
        walk_(schedule, nest_),
        map_(task.map),
        has_spans_(period_of(task) > 0) {}

  /// `is_whole_kernel` if no other task runs in the same launch.
  void emit_task(bool is_whole_kernel) {
    const size_t depth = out_.depth();
    if (is_whole_kernel) {
      constant_ = unwritten_slots();
    }
    open_items();
    if (map_.folds) {
      emit_fold();
    } else {
      open_turns();
      emit_body({.owners = map_.owners});
    }
    out_.close_to(depth);
  }

  void emit_all_steps() {
    const size_t depth = out_.depth();
    constant_ = unwritten_slots();
    map_.spreads_steps = false;
    open_items();
    ThreadState thread;
    std::map<int, Access> kept;
    for (const Store& store : nest_.stores) {
      if (store.next_step || is_total(store)) {
        kept[store.target.slot] = walk_.target_of(store);
      }
    }
    for (const auto& [slot, access] : kept) {
      thread.elements[slot] = identifier(schedule_.slots[slot].name, "kept", slot);
      out_.line("auto {} = *{};", thread.elements[slot], element_at(access, "part.steps.first"));
    }
    out_.line("#pragma unroll 4");
    out_.open("for (lf::Index t = part.steps.first; t < part.steps.last; ++t)");
    emit_prefetches();
    emit_body(thread);
    out_.close();
    for (const auto& [slot, access] : kept) {
      out_.line("*{} = {};", element_at(access, "part.steps.last"), thread.elements[slot]);
    }
    out_.close_to(depth);
  }

 private:
  [[nodiscard]] std::string size(int64_t number) const { return spell_size(schedule_, number); }

  void emit_body(const ThreadState& thread) {
    const size_t depth = out_.depth();
    if (!schedule_.extent_slots.empty() && is_per_step(phase_)) {
      out_.open("/* at this step's sizes, which an index may be checked against */");
      declare_device_sizes(out_, schedule_, phase_, "t");
    }
    declare_pointers(out_, walk_, constant_);
    emit_statements(out_, walk_, thread);
    out_.close_to(depth);
  }

  [[nodiscard]] std::set<int> unwritten_slots() const {
    std::set<int> slots = walk_.slots();
    for (const Store& store : nest_.stores) {
      slots.erase(store.target.slot);
    }
    return slots;
  }

  /// The address of the item's element at some step.
  [[nodiscard]] std::string element_at(const Access& access, std::string_view step) const {
    const std::string_view type = c_type(schedule_.slots[access.slot].dtype);
    const std::string row = text(info(Dialect::Cuda).row_pointer, access.slot, type, step);
    return text("({}{})", row, offset_terms(walk_, access));
  }

  /// Takes the coordinates of the loops that are spread, or of the others, off the variable `rest`.
  void take_coordinates(bool spread) {
    for (int axis = walk_.innermost(); axis >= 0; --axis) {
      if (map_.spreads[axis] == spread) {
        out_.line("const lf::Index i{} = lf::take(rest, {});", axis,
                  has_spans_ ? "span" : size(walk_.extent(axis)));
      }
    }
  }

  /// Opens the loop over a thread's items.
  void open_items() {
    out_.line("using V = lf::Lanes<{}>;", map_.lanes);
    if (has_spans_) {
      out_.line("const lf::Range span = team.span({});", map_.items);
    }
    out_.line("const lf::Index items = {}{}{};",
              map_.spreads_steps ? "lf::size(part.steps) * " : "",
              map_.spreads_rows ? "lf::size(part.rows) * " : "",
              has_spans_ ? "lf::size(span)" : size(map_.items));
    out_.open(
        "for (auto item = team.rank / V::count; item < items{}; item += team.size / V::count)",
        map_.owners > 1 ? text(" * {}", map_.owners) : "");
    out_.line("auto rest = item;");
    take_coordinates(/*spread=*/true);
    if (map_.owners > 1) {
      out_.line("const lf::Index owner = lf::take(rest, {});", map_.owners);
    }
    if (map_.spreads_rows) {
      out_.line("const lf::Index row = lf::take(rest, part.rows);");
    }
    if (map_.spreads_steps) {
      out_.line("const lf::Index t = lf::take_last(rest, part.steps);");
    }
  }

  /// Opens the loops that one thread has to take in order.
  void open_turns() {
    const auto open = [&](const std::string& name, const std::string& first,
                          const std::string& last) {
      out_.open("for (lf::Index {0} = {1}; {0} < {2}; ++{0})", name, first, last);
    };
    if (!map_.spreads_steps) {
      open("t", "part.steps.first", "part.steps.last");
    }
    if (!map_.spreads_rows) {
      open("row", "part.rows.first", "part.rows.last");
    }
    for (int axis = 0; axis <= walk_.innermost(); ++axis) {
      if (!map_.spreads[axis]) {
        open(text("i{}", axis), "0", size(walk_.extent(axis)));
      }
    }
  }

  void emit_fold() {
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      const Store& store = nest_.stores[i];
      const DType dtype = schedule_.loop.graph[store.value].dtype;
      out_.line("auto running{} = {};", i, identity(store.combine, dtype, Dialect::Cuda));
    }
    out_.line("#pragma unroll 8");
    out_.open("for (decltype(item) term = V::lane(); term < {}{}; term += V::count)",
              map_.spreads_steps ? "" : "lf::size(part.steps) * ", size(map_.terms));
    out_.line("rest = term;");
    take_coordinates(/*spread=*/false);
    if (!map_.spreads_steps) {
      out_.line("const lf::Index t = lf::take_last(rest, part.steps);");
    }
    emit_body({.folds = true});
    out_.close();
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      const Store& store = nest_.stores[i];
      const bool replaces = store.clears && replaces_targets(schedule_, nest_, map_);
      out_.line("V::reduce<{}, {}>({}, running{});", spelling(store.combine),
                spelling(replaces ? Combine::Assign : store.combine),
                element_at(walk_.target_of(store), map_.spreads_steps ? "t" : "0"), i);
    }
  }

  /// One thread has nothing else to do while it waits for memory.
  void emit_prefetches() {
    constexpr int kStepsAhead = 16;
    out_.line("const lf::Index later = lf::minimum(t + {}, part.steps.last - 1);", kStepsAhead);
    std::set<std::string> addresses;
    for (const Access& source : walk_.sources()) {
      if (constant_.contains(source.slot) &&
          is_per_step(schedule_.loop, schedule_.slots[source.slot])) {
        addresses.insert(element_at(source, "later"));
      }
    }
    for (const std::string& address : addresses) {
      out_.line("lf::prefetch{};", address);
    }
  }

  Writer& out_;
  const Schedule& schedule_;
  Phase phase_;
  const Nest& nest_;
  NestWalk walk_;
  ThreadMap map_;
  bool has_spans_;
  std::set<int> constant_;  // slots that nothing writes during the launch
};

}  // namespace

void emit_device_nest(Writer& out, const Schedule& schedule, Phase phase, const DeviceTask& task) {
  DeviceNestEmitter(out, schedule, phase, task).emit_task(phase != Phase::Step);
}

void emit_steps_per_element(Writer& out, const Schedule& schedule, const DeviceTask& task) {
  DeviceNestEmitter(out, schedule, Phase::Step, task).emit_all_steps();
}

}  // namespace loopfuse
