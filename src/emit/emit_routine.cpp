#include "emit/emit_routine.h"

#include <algorithm>
#include <set>

#include "emit/embedded.h"
#include "emit/spelling.h"

namespace loopfuse {
namespace {

/// Whether a batch of matrices has a last axis for rows; see passes/across_rows.h.
bool has_lanes(const Node& matrices) { return matrices.rank() == 4; }

void open_cpu_loops(Writer& out, const Schedule& schedule, const std::set<int>& slots,
                    const Node& matrix, int64_t columns) {
  out.line("using V = lf::Lanes<{}>;", size_of(matrix.dtype));
  for (const int slot : slots) {
    out.line("const lf::Array array{0} = frame.arrays[{0}];", slot);
  }
  out.open("for (lf::Index t = steps.first; t < steps.last; ++t)");
  declare_sizes(out, schedule);
  out.open("for (lf::Index row = 0; row < frame.rows; ++row)");
  out.open("for (lf::Index batch = 0; batch < {}; ++batch)", spell_size(schedule, matrix.shape[0]));
  if (has_lanes(matrix)) {
    out.open("for (lf::Index lane = 0; lane < {}; lane += V::count)", matrix.shape.back());
  } else {
    out.open("for (lf::Index column = 0; column < {}; column += V::count)", columns);
  }
}

void open_device_loop(Writer& out, const Schedule& schedule, const Node& matrix, int64_t columns) {
  out.line("using V = lf::Lanes<1>;");
  out.line("const lf::Index items = lf::size(part.steps) * lf::size(part.rows) * {};",
           spell_size(schedule, matrix.shape[0] * columns));
  out.open("for (auto item = team.rank; item < items; item += team.size)");
  out.line("auto rest = item;");
  out.line("const lf::Index column = lf::take(rest, {});", columns);
  out.line("const lf::Index batch = lf::take(rest, {});", spell_size(schedule, matrix.shape[0]));
  out.line("const lf::Index row = lf::take(rest, part.rows);");
  out.line("const lf::Index t = lf::take_last(rest, part.steps);");
}

}  // namespace

void paste_routines(Writer& out, const Schedule& schedule, Dialect dialect) {
  const auto is_routine = [](const Task& task) {
    return std::holds_alternative<RoutineCall>(task);
  };
  if (std::ranges::any_of(schedule.tasks, [&](const std::vector<Task>& tasks) {
        return std::ranges::any_of(tasks, is_routine);
      })) {
    out.paste(kernel_header("routines.h"));
    out.paste(dialect == Dialect::Cpu ? kernel_header("lane_routines.h") : "");
  }
}

void emit_routine(Writer& out, const Schedule& schedule, const RoutineCall& call, Dialect dialect) {
  const Graph& graph = schedule.loop.graph;
  const Node& node = graph[call.node];
  const Node& first = graph[node.operands[0]];
  std::vector<Id> matrices = node.operands;
  matrices.push_back(call.node);
  std::set<int> slots;
  for (const Id id : matrices) {
    slots.insert(schedule.accesses[id].slot);
  }

  const size_t depth = out.depth();
  const int64_t columns = columns_of(graph, node, dialect);
  if (dialect == Dialect::Cpu) {
    open_cpu_loops(out, schedule, slots, first, columns);
  } else {
    open_device_loop(out, schedule, first, columns);
  }
  std::vector<std::string> names;
  for (const Id id : matrices) {
    const auto& [slot, offset, strides, sized_offsets] = schedule.accesses[id];
    const std::string_view type = c_type(graph[id].dtype);
    names.push_back(identifier(graph[id].origin.name, "m", count_of(names)));
    const std::string start =
        text("{} + {}{} + batch * {}", text(info(dialect).row_pointer, slot, type, "t"), offset,
             sized_terms(schedule, sized_offsets), spell_size(schedule, strides[0]));
    const std::string row = spell_size(schedule, strides[1]);
    const std::string column = spell_size(schedule, strides[2]);
    if (has_lanes(node)) {
      out.line("const lf::MatrixInLanes<V, {0}> {1} = {{2} + lane * {5}, {3}, {4}, {5}};", type,
               names.back(), start, row, column, spell_size(schedule, strides[3]));
    } else {
      out.line("const lf::Matrix<{}> {} = {{}, {}, {}};", type, names.back(), start, row, column);
    }
  }
  Ints settings{first.shape[2], node.shape[2]};
  settings.insert(settings.end(), node.attributes.begin(), node.attributes.end());
  out.line("// line {}", node.origin.line);
  out.line("{}<V, {}>({}, {}frame);", info(node.op).spelling, join(settings), join(names),
           has_lanes(node) ? "" : "column, ");
  out.close_to(depth);
}

}  // namespace loopfuse
