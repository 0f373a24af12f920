#include "emit/emit_statements.h"

#include <algorithm>
#include <map>

#include "emit/spelling.h"

namespace loopfuse {
namespace {

bool may_overflow(const Node& node) {
  return node.dtype == DType::Int64 &&
         (node.op == Op::Add || node.op == Op::Sub || node.op == Op::Mul || node.op == Op::Neg);
}

class StatementEmitter {
 public:
  StatementEmitter(Writer& out, const NestWalk& walk, const ThreadState& thread)
      : out_(out),
        walk_(walk),
        thread_(thread),
        dialect_(walk.dialect()),
        graph_(walk.schedule().loop.graph) {}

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
    if (const Id id = skip_unit_reshapes(graph_, store.value); adds_product(store, id)) {
      out_.line("running{0} = V::add_product(running{0}, {1}, {2}, {3});", number, lanes_of(walk_),
                use(graph_[id].operands[0]), use(graph_[id].operands[1]));
      return;
    }
    if (thread_.folds || walk_.held_from(store) >= 0) {
      out_.line("running{0} = V::accumulate<{1}>(running{0}, {2}, {3});", number, combine,
                lanes_of(walk_), value);
      return;
    }
    const Access target = walk_.target_of(store);
    std::string place = address_of(walk_, target, store.next_step);
    if (const auto kept = thread_.elements.find(target.slot); kept != thread_.elements.end()) {
      out_.line("V::store<{}>(&{}, 0, 1, {});", combine, kept->second, value);
      if (!walk_.schedule().slots[target.slot].is_read_behind || !store.next_step) {
        return;
      }
    }
    if (store.index >= 0) {
      const std::string index = use(store.index);
      if (!walk_.is_uniform(store.index) || lane_stride(target) == 0) {
        const std::string guard =
            thread_.owners > 1 ? text("if (({} & {}) == owner) ", index, thread_.owners - 1) : "";
        out_.line("{}V::scatter<{}>({}, {}, {}, {} * {}, {});", guard, combine, place,
                  size(lane_stride(target)), lanes_of(walk_), index, size(store.index_stride),
                  value);
        return;
      }
      place += text(" + {}[0] * {}", index, size(store.index_stride));
      if (walk_.adds_in_runs(store)) {
        out_.line("run{}.add({}, {});", number, place, value);
        return;
      }
    }
    out_.line("V::store<{}>({}{}, {});", combine, place, layout(target, is_whole_), value);
  }

  /// Whether the stores from now on run only for a vector that has no idle lanes.
  void assume_whole(bool is_whole) { is_whole_ = is_whole; }

  /// An expression for the value, loading it first if this is its first use.
  std::string use(Id id) {
    const Node& node = graph_[id];
    if (node.op == Op::Constant) {
      return text("V::splat({})", literal(node.number, node.dtype, dialect_));
    }
    if (!walk_.is_loaded(id)) {
      return variable(skip_unit_reshapes(graph_, id));
    }
    const Access access = walk_.source_of(id);
    const auto kept = thread_.elements.find(access.slot);
    const std::string load = kept != thread_.elements.end()
                                 ? kept->second
                                 : text("V::load({}{})", address_of(walk_, access), layout(access));
    const auto [entry, is_new] = loads_.try_emplace(load, variable(id));
    if (is_new) {
      out_.line("const auto {} = {};", entry->second, load);
    }
    return entry->second;
  }

 private:
  [[nodiscard]] bool adds_product(const Store& store, Id value) const {
    return store.combine == Combine::Add && walk_.held_from(store) >= 0 &&
           graph_[value].op == Op::Mul && is_float(graph_[value].dtype) && !walk_.is_loaded(value);
  }

  /// The arguments after an address. The commonest layouts have overloads that are quick to build.
  [[nodiscard]] std::string layout(const Access& access, bool is_whole = false) const {
    const int64_t stride = lane_stride(access);
    if (dialect_ == Dialect::Cpu && stride == 0) {
      return ", lf::One{}";
    }
    if (dialect_ == Dialect::Cpu && stride == 1) {
      return walk_.has_partial_vector() && !is_whole ? ", n" : "";
    }
    return text(", {}, {}", size(stride), lanes_of(walk_));
  }

  [[nodiscard]] std::string variable(Id id) const {
    return identifier(graph_[id].origin.name, "v", id);
  }

  [[nodiscard]] std::string size(int64_t number) const {
    return spell_size(walk_.schedule(), number);
  }

  std::string gather_expression(Id id) {
    const Node& node = graph_[id];
    const Access table = walk_.table_of(id);
    const std::string index = use(node.operands[1]);
    const std::string stride =
        size(walk_.schedule().accesses[node.operands[0]].strides[node.axis()]);
    if (walk_.is_uniform(node.operands[1])) {
      return text("V::load({} + {}[0] * {}, {}, {})", address_of(walk_, table), index, stride,
                  size(lane_stride(table)), lanes_of(walk_));
    }
    return text("V::gather({}, {}, {}, {} * {})", address_of(walk_, table),
                size(lane_stride(table)), lanes_of(walk_), index, stride);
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
      case Op::InUse:
        return "V::mask(V::iota(i0) < frame.lanes)";
      case Op::Gather:
        return gather_expression(id);
      case Op::Cast:
        return cast_expression(node);
      case Op::CheckIndex:
        return text("V::check_index({}, {}, {}, frame)", use(node.operands[0]),
                    size(node.attributes[0]), lanes_of(walk_));
      default:
        break;
    }
    std::vector<std::string> operands;
    operands.reserve(node.operands.size());
    for (const Id operand : node.operands) {
      operands.push_back(use(operand));
    }
    if (divides_integers(node)) {
      operands[1] = text("V::check_divisor({}, {}, frame)", operands[1], lanes_of(walk_));
    }
    if (dialect_ == Dialect::Cuda && may_overflow(node)) {
      // NVRTC has no -fwrapv, and takes a signed overflow for impossible.
      operands[0] = text("lf::wrapping({})", operands[0]);
      return text("lf::Index({})", substitute(info(node.op).spelling, operands));
    }
    return substitute(info(node.op).spelling, operands);
  }

  Writer& out_;
  const NestWalk& walk_;
  const ThreadState& thread_;
  Dialect dialect_;
  const Graph& graph_;
  std::map<std::string, std::string> loads_;
  int line_ = 0;
  bool is_whole_ = false;
};

}  // namespace

void emit_statements(Writer& out, const NestWalk& walk, const ThreadState& thread) {
  StatementEmitter emitter(out, walk, thread);
  const Nest& nest = walk.nest();
  for (const Id id : nest.nodes) {
    emitter.emit_node(id);
  }
  // All loads come first, since a store may change a variable or memory that a later one reads.
  for (const Store& store : nest.stores) {
    emitter.use(store.value);
    if (store.index >= 0) {
      emitter.use(store.index);
    }
  }
  const auto emit_stores = [&] {
    for (int i = 0; i < count_of(nest.stores); ++i) {
      emitter.emit_store(nest.stores[i], i);
    }
  };
  const auto is_plain = [&](const Store& store) {
    return store.index < 0 && walk.held_from(store) < 0;
  };
  if (!walk.has_partial_vector() || !walk.has_whole_vector() || nest.stores.size() < 2 ||
      !std::ranges::all_of(nest.stores, is_plain)) {
    emit_stores();
    return;
  }
  // One test for all the stores, each of which then knows its length.
  out.open("if (n == V::count)");
  emitter.assume_whole(true);
  emit_stores();
  emitter.assume_whole(false);
  out.close();
  out.open("else");
  out.line("const lf::Index n = {} & (V::count - 1);",
           spell_size(walk.schedule(), walk.extent(walk.lane_axis())));
  emit_stores();
  out.close();
}

}  // namespace loopfuse
