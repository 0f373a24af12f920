#include "codegen/emit_nest.h"

#include <algorithm>
#include <map>
#include <set>

#include "codegen/spelling.h"

namespace loopfuse {
namespace {

class NestEmitter {
 public:
  NestEmitter(Writer& out, const Schedule& schedule, const Nest& nest, Dialect dialect)
      : out_(out),
        dialect_(dialect),
        schedule_(schedule),
        graph_(schedule.loop.graph),
        nest_(nest),
        local_(nest.nodes.begin(), nest.nodes.end()) {
    survey();
    merge_axes();
    lane_axis_ = count_of(axes_) - 1;
  }

  void emit_for_vectors(const std::string& name, int vector_bytes) {
    vector_lanes_ = vector_bytes / width_;
    lanes_ = axes_.back().extent % vector_lanes_ == 0 ? "V::count" : "n";
    move_short_sums_inside();
    const auto spans_nest = [&](const Store& store) { return held_from(store) == 0; };
    is_shared_ = operations_of(nest_) >= kOperationsPerMember &&
                 std::ranges::none_of(nest_.stores, spans_nest) &&
                 map_threads(schedule_, nest_, loops()).spreads[0];
    if (!is_shared_) {
      open_function(name, "");
      emit_clears();
      emit_loop(0);
      out_.close_to(0);
      out_.line("");
      return;
    }
    open_function(name + "_part", ", lf::Member member");
    const bool by_vectors = lane_axis_ == 0 || folds_together(0);
    out_.line("const lf::Part part = lf::part_of({}, {}, member);", axes_[0].extent,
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
    out_.line("frame.share(frame, {}_part, steps, {});", name, operations_of(nest_));
    out_.close();
    out_.line("");
  }

  void emit_for_threads(const ThreadMap& map) {
    const size_t depth = out_.depth();
    spreads_ = map.spreads;
    open_items(map);
    emit_pointers();
    emit_loop(0);
    out_.close_to(depth);
  }

  [[nodiscard]] NestLoops loops() const {
    const auto per_loop = [&](const Access& access) {
      Access merged{.slot = access.slot, .offset = access.offset};
      for (const Axis& axis : axes_) {
        merged.strides.push_back(access.strides.empty() ? 0 : access.strides[axis.innermost]);
      }
      return merged;
    };
    NestLoops loops;
    std::ranges::transform(axes_, std::back_inserter(loops.extents), &Axis::extent);
    std::ranges::transform(touched_, std::back_inserter(loops.touched), per_loop);
    for (const Store& store : nest_.stores) {
      loops.targets.push_back(per_loop(target_of(store)));
    }
    return loops;
  }

 private:
  /// A loop of the nest, and the innermost axis of the domain that it covers.
  struct Axis {
    int64_t extent;
    int innermost;
  };

  /// An access with one stride per axis of the nest's domain.
  [[nodiscard]] Access over_domain(Access access, Id shaped_like) const {
    Ints strides;
    for (int axis = 0; axis < graph_[shaped_like].rank(); ++axis) {
      if (graph_[shaped_like].shape[axis] != 1) {
        strides.push_back(access.strides[axis]);
      }
    }
    access.strides = std::move(strides);
    return access;
  }

  [[nodiscard]] Access source_of(Id id) const { return over_domain(schedule_.accesses[id], id); }
  [[nodiscard]] Access target_of(const Store& store) const {
    return over_domain(store.target, store.value);
  }

  /// A gather's table, with the indexed axis left to the index.
  [[nodiscard]] Access table_of(Id gather) const {
    Access table = schedule_.accesses[graph_[gather].operands[0]];
    table.strides[graph_[gather].axis()] = 0;
    return over_domain(table, gather);
  }

  [[nodiscard]] bool is_loaded(Id id) const {
    return graph_[id].op != Op::Constant && !local_.contains(skip_unit_reshapes(graph_, id));
  }

  void survey() {
    const auto note_value = [&](Id id) {
      width_ = std::max(width_, size_of(graph_[id].dtype));
      if (is_loaded(id)) {
        touched_.push_back(source_of(id));
      }
    };
    for (const Id id : nest_.nodes) {
      note_value(id);
      if (graph_[id].op == Op::Gather) {
        touched_.push_back(table_of(id));
        note_value(graph_[id].operands[1]);
      } else {
        std::ranges::for_each(graph_[id].operands, note_value);
      }
    }
    for (const Store& store : nest_.stores) {
      note_value(store.value);
      note_value(store.index >= 0 ? store.index : store.value);
      touched_.push_back(target_of(store));
    }
    for (const Access& access : touched_) {
      slots_.insert(access.slot);
    }
  }

  /// Neighbouring axes become one loop where every access runs straight through both.
  void merge_axes() {
    for (int axis = 0; axis < count_of(nest_.domain); ++axis) {
      const int64_t extent = nest_.domain[axis];
      const bool continues = axis > 0 && std::ranges::all_of(touched_, [&](const Access& access) {
                               return access.strides[axis - 1] == access.strides[axis] * extent;
                             });
      if (continues) {
        axes_.back() = {axes_.back().extent * extent, axis};
      } else {
        axes_.push_back({extent, axis});
      }
    }
    if (axes_.empty()) {
      axes_.push_back({1, -1});
    }
  }

  /// Loops that only add a few terms to each target go inside the loop over vectors, so that the
  /// sums stay in registers.
  void move_short_sums_inside() {
    constexpr int64_t kMostTerms = 32;
    std::vector<Access> sums;
    for (const Store& store : nest_.stores) {
      if (store.index >= 0 ||
          (store.combine != Combine::Assign && lane_stride(target_of(store)) == 0)) {
        return;
      }
      if (store.combine != Combine::Assign) {
        sums.push_back(target_of(store));
      }
    }
    int64_t terms = 1;
    for (int axis = lane_axis_ - 1; axis >= 0 && !sums.empty(); --axis) {
      const auto is_summed = [&](const Access& sum) { return stride_along(sum, axis) == 0; };
      if (std::ranges::all_of(sums, is_summed) && terms * axes_[axis].extent <= kMostTerms) {
        terms *= axes_[axis].extent;
        const auto moved = axes_.begin() + axis;
        std::rotate(moved, moved + 1, axes_.begin() + lane_axis_ + 1);
        --lane_axis_;
      }
    }
  }

  [[nodiscard]] int64_t lane_stride(const Access& access) const {
    return access.strides.empty() ? 0 : access.strides.back();
  }

  [[nodiscard]] std::string pointer(int slot) const {
    return identifier(schedule_.slots[slot].name, "p", slot);
  }

  [[nodiscard]] int64_t stride_along(const Access& access, int axis) const {
    return access.strides.empty() ? 0 : access.strides[axes_[axis].innermost];
  }

  /// The element that the first `loops` loops have reached; by default, all of them.
  [[nodiscard]] std::string address(const Access& access, bool next_step = false,
                                    int loops = -1) const {
    std::string sum = pointer(access.slot) + (next_step ? "_next" : "");
    if (access.offset != 0) {
      sum += text(" + {}", access.offset);
    }
    for (int axis = 0; axis < (loops < 0 ? count_of(axes_) : loops); ++axis) {
      if (const int64_t stride = stride_along(access, axis); stride != 0) {
        sum += stride == 1 ? text(" + i{}", axis) : text(" + i{} * {}", axis, stride);
      }
    }
    return sum;
  }

  /// Opens a CPU function and its loops over steps and rows.
  void open_function(const std::string& name, std::string_view more_parameters) {
    out_.open("static void {}(const lf::Frame& frame, lf::Steps steps{})", name, more_parameters);
    out_.line("using V = lf::Lanes<{}>;", width_);
    for (const int slot : slots_) {
      out_.line("const lf::Array array{} = frame.arrays[{}];", slot, slot);
    }
    out_.open("for (lf::Index t = steps.first; t < steps.last; ++t)");
    out_.open("for (lf::Index row = 0, rows = frame.rows; row < rows; ++row)");
    emit_pointers();
  }

  /// Opens the loop over a GPU thread's items, and gives each its step, row and spread axes.
  void open_items(const ThreadMap& map) {
    out_.line("using V = lf::Lanes<{}>;", map.lanes);
    out_.line("const lf::Index items = {}{}{};", map.spreads_steps ? "lf::size(part.steps) * " : "",
              map.spreads_rows ? "lf::size(part.rows) * " : "", map.items);
    out_.open("for (auto item = team.rank / V::count; item < items; item += team.size / V::count)");
    out_.line("lf::Index rest = item;");
    for (int axis = count_of(axes_) - 1; axis >= 0; --axis) {
      if (map.spreads[axis]) {
        out_.line("const lf::Index i{} = lf::take(rest, {});", axis, axes_[axis].extent);
      }
    }
    const auto take_or_loop = [&](bool spreads, std::string_view name, std::string_view range) {
      if (spreads) {
        out_.line("const lf::Index {} = lf::take(rest, {});", name, range);
      } else {
        out_.open("for (lf::Index {0} = {1}.first; {0} < {1}.last; ++{0})", name, range);
      }
    };
    take_or_loop(map.spreads_rows, "row", "part.rows");
    take_or_loop(map.spreads_steps, "t", "part.steps");
  }

  void emit_pointers() {
    const std::string_view declaration =
        dialect_ == Dialect::Cpu ? "auto* const {0}{1} = array{2}.at<{3}>({4}, row);"
                                 : "auto* const {0}{1} = lf::at<{3}>(frame.array{2}, {4}, row);";
    const auto declare = [&](int slot, std::string_view suffix, std::string_view step) {
      out_.line(declaration, pointer(slot), suffix, slot, c_type(schedule_.slots[slot].dtype),
                step);
    };
    for (const int slot : slots_) {
      declare(slot, "", "t");
    }
    for (const Store& store : nest_.stores) {
      if (store.next_step) {
        declare(store.target.slot, "_next", "t + 1");
      }
    }
  }

  void emit_clears() {
    for (const Store& store : nest_.stores) {
      if (const Slot& slot = schedule_.slots[store.target.slot]; store.clears) {
        out_.line("V::fill({}, {}, {});", pointer(store.target.slot), slot.elements,
                  identity(store.combine, slot.dtype, dialect_));
      }
    }
  }

  [[nodiscard]] int innermost() const { return count_of(axes_) - 1; }

  /// The outermost loop through which a reduction can run in a register, or -1.
  [[nodiscard]] int held_from(const Store& store) const {
    if (store.index >= 0 || store.combine == Combine::Assign || nest_.domain.empty()) {
      return -1;
    }
    const Access target = target_of(store);
    const bool is_one_vector = axes_[lane_axis_].extent <= vector_lanes_;
    const bool folds = lane_stride(target) == 0;
    if (!folds && !is_one_vector) {
      return lane_axis_ < innermost() ? lane_axis_ + 1 : -1;
    }
    int axis = lane_axis_;
    while (dialect_ == Dialect::Cpu && axis > 0 && stride_along(target, axis - 1) == 0) {
      --axis;
    }
    return folds || axis < innermost() ? axis : -1;
  }

  /// Whether the loop leaves one element of the store per iteration. Folding the lanes of many
  /// iterations together takes far fewer shuffles than folding each.
  [[nodiscard]] bool folds_together(const Store& store, int axis) const {
    return dialect_ == Dialect::Cpu && held_from(store) == axis + 1 &&
           lane_stride(target_of(store)) == 0 && axes_[axis].extent >= vector_lanes_;
  }

  [[nodiscard]] bool folds_together(int axis) const {
    return std::ranges::any_of(nest_.stores,
                               [&](const Store& store) { return folds_together(store, axis); });
  }

  /// Returns false if a GPU thread has just one iteration, and so no loop.
  bool open_loop(int axis) {
    if (!spreads_.empty() && spreads_[axis]) {
      return false;
    }
    const bool is_divided = is_shared_ && axis == 0;
    const bool by_lanes = axis == lane_axis_;
    const std::string_view start = by_lanes && dialect_ == Dialect::Cuda ? "V::lane()" : "0";
    out_.open("for (lf::Index i{0} = {1}; i{0} < {2}; i{0} += {3})", axis,
              is_divided ? "part.first" : start,
              is_divided ? "part.last" : text("{}", axes_[axis].extent),
              by_lanes ? "V::count" : "1");
    return true;
  }

  void emit_loop(int axis) {
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      const Store& store = nest_.stores[i];
      const DType dtype = graph_[store.value].dtype;
      if (held_from(store) == axis) {
        out_.line("auto running{} = V::splat({});", i, identity(store.combine, dtype, dialect_));
      } else if (folds_together(store, axis)) {
        out_.line("V::Of<{}> unfolded{}[V::count];", c_type(dtype), i);
      }
    }
    const bool is_open = open_loop(axis);
    if (axis == lane_axis_ && lanes_ == "n") {
      out_.line("const lf::Index n = lf::min(V::count, {} - i{});", axes_[axis].extent, axis);
    }
    if (axis < innermost()) {
      emit_loop(axis + 1);
    } else {
      emit_body();
    }
    if (is_open) {
      out_.close();
    }
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      if (held_from(nest_.stores[i]) == axis) {
        emit_release(nest_.stores[i], i, axis);
      }
    }
  }

  void emit_body() {
    for (const Id id : nest_.nodes) {
      emit_node(id);
    }
    for (int i = 0; i < count_of(nest_.stores); ++i) {
      emit_store(nest_.stores[i], i);
    }
  }

  /// Moves a running value to memory, after loop number `axis`.
  void emit_release(const Store& store, int number, int axis) {
    const Access target = target_of(store);
    const std::string place = address(target, /*next_step=*/false, axis);
    const std::string_view combine = spelling(store.combine);
    if (lane_stride(target) != 0) {
      const std::string lanes = axis > lane_axis_ ? lanes_ : text("{}", axes_[lane_axis_].extent);
      out_.line("V::store<{}>({}, {}, {}, running{});", combine, place, lane_stride(target), lanes,
                number);
    } else if (axis > 0 && folds_together(store, axis - 1)) {
      out_.line("V::reduce_together<{0}>({1}, {2}, i{3}, {4}, unfolded{5}, running{5});", combine,
                place, stride_along(target, axis - 1), axis - 1, axes_[axis - 1].extent, number);
    } else {
      out_.line("V::reduce<{}>({}, running{});", combine, place, number);
    }
  }

  [[nodiscard]] std::string variable(Id id) const {
    return identifier(graph_[id].origin.name, "v", id);
  }

  /// An expression for the value, loading it first if this is its first use.
  std::string use(Id id) {
    const Node& node = graph_[id];
    if (node.op == Op::Constant) {
      return text("V::splat({})", literal(node.number, node.dtype, dialect_));
    }
    if (!is_loaded(id)) {
      return variable(skip_unit_reshapes(graph_, id));
    }
    const Access access = source_of(id);
    const std::string load =
        text("V::load({}, {}, {})", address(access), lane_stride(access), lanes_);
    const auto [entry, is_new] = loads_.try_emplace(load, variable(id));
    if (is_new) {
      out_.line("const auto {} = {};", entry->second, load);
    }
    return entry->second;
  }

  /// An index that is the same in every lane lets a gather or scatter move whole vectors.
  [[nodiscard]] bool is_uniform(Id index) const {
    return dialect_ == Dialect::Cpu && (nest_.domain.empty() || graph_[index].op == Op::Constant ||
                                        (is_loaded(index) && lane_stride(source_of(index)) == 0));
  }

  std::string gather_expression(Id id) {
    const Node& node = graph_[id];
    const Access table = table_of(id);
    const std::string index = use(node.operands[1]);
    const int64_t stride = schedule_.accesses[node.operands[0]].strides[node.axis()];
    if (is_uniform(node.operands[1])) {
      return text("V::load({} + {}[0] * {}, {}, {})", address(table), index, stride,
                  lane_stride(table), lanes_);
    }
    return text("V::gather({}, {}, {}, {} * {})", address(table), lane_stride(table), lanes_, index,
                stride);
  }

  std::string cast_expression(const Node& node) {
    const std::string operand = use(node.operands[0]);
    if (node.dtype == DType::Bool) {
      return text("V::mask({} != 0)", operand);
    }
    if (graph_[node.operands[0]].dtype == DType::Bool) {
      return text("lf::select({}, V::splat({}), V::splat({}))", operand,
                  literal(1, node.dtype, dialect_), literal(0, node.dtype, dialect_));
    }
    return text("V::cast<{}>({})", c_type(node.dtype), operand);
  }

  std::string expression(Id id) {
    const Node& node = graph_[id];
    switch (node.op) {
      case Op::Iota:
        return "V::iota(i0)";
      case Op::Gather:
        return gather_expression(id);
      case Op::Cast:
        return cast_expression(node);
      case Op::CheckIndex:
        return text("V::check_index({}, {}, {}, frame)", use(node.operands[0]), node.attributes[0],
                    lanes_);
      default:
        break;
    }
    std::vector<std::string> operands;
    operands.reserve(node.operands.size());
    for (const Id operand : node.operands) {
      operands.push_back(use(operand));
    }
    if (divides_integers(node)) {
      operands[1] = text("V::check_divisor({}, {}, frame)", operands[1], lanes_);
    }
    return substitute(info(node.op).spelling, operands);
  }

  void emit_node(Id id) {
    if (const int line = graph_[id].origin.line; line != 0 && line != line_) {
      out_.line("// line {}", line_ = line);
    }
    const std::string value = expression(id);
    out_.line("const auto {} = {};", variable(id), value);
  }

  void emit_store(const Store& store, int number) {
    const std::string value = use(store.value);
    const std::string_view combine = spelling(store.combine);
    if (held_from(store) >= 0) {
      out_.line("running{0} = V::accumulate<{1}>(running{0}, {2}, {3});", number, combine, lanes_,
                value);
      return;
    }
    const Access target = target_of(store);
    std::string place = address(target, store.next_step);
    if (store.index >= 0) {
      const std::string index = use(store.index);
      if (!is_uniform(store.index) || lane_stride(target) == 0) {
        out_.line("V::scatter<{}>({}, {}, {}, {} * {}, {});", combine, place, lane_stride(target),
                  lanes_, index, store.index_stride, value);
        return;
      }
      place += text(" + {}[0] * {}", index, store.index_stride);
    }
    out_.line("V::store<{}>({}, {}, {}, {});", combine, place, lane_stride(target), lanes_, value);
  }

  Writer& out_;
  Dialect dialect_;
  const Schedule& schedule_;
  const Graph& graph_;
  const Nest& nest_;
  std::set<Id> local_;
  std::vector<Access> touched_;
  std::set<int> slots_;
  int64_t width_ = 4;
  std::vector<Axis> axes_;
  std::string lanes_ = "1";  // how many are in use
  int lane_axis_ = 0;        // the loop that takes a vector at a time
  int64_t vector_lanes_ = 0;
  bool is_shared_ = false;     // whether a team of CPU threads divides the outermost loop
  std::vector<bool> spreads_;  // the loops that are dealt out among GPU threads
  std::map<std::string, std::string> loads_;
  int line_ = 0;
};

}  // namespace

void emit_nest(Writer& out, const Schedule& schedule, const Nest& nest, const std::string& name,
               int vector_bytes) {
  NestEmitter(out, schedule, nest, Dialect::Cpu).emit_for_vectors(name, vector_bytes);
}

ThreadMap thread_map_of(const Schedule& schedule, const Nest& nest) {
  Writer unused;
  return map_threads(schedule, nest, NestEmitter(unused, schedule, nest, Dialect::Cuda).loops());
}

void emit_device_nest(Writer& out, const Schedule& schedule, const Nest& nest,
                      const ThreadMap& map) {
  NestEmitter(out, schedule, nest, Dialect::Cuda).emit_for_threads(map);
}

}  // namespace loopfuse
