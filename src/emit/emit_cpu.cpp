#include "emit/emit_cpu.h"

#include "emit/embedded.h"
#include "emit/emit_nest.h"
#include "emit/emit_routine.h"
#include "emit/spelling.h"

namespace loopfuse {
namespace {

/// Steps that differ in size cannot be stacked into one product.
void emit_product(Writer& out, const Schedule& schedule, const ProductCall& call) {
  const Extents& extents = schedule.loop.graph.extents();
  const lf::Product& p = call.product;
  Ints sizes{p.batch, p.m, p.n, p.k};
  for (const lf::Matrices& of : {p.a, p.b, p.c}) {
    sizes.insert(sizes.end(), {of.batch, of.row, of.column});
  }
  for (const Ints& offsets : call.sized_offsets) {
    sizes.insert(sizes.end(), offsets.begin(), offsets.end());
  }
  if (!is_sized(extents, sizes)) {
    declare_product(out, schedule, call, "static constexpr");
    out.line("frame.multiply(frame, product, steps);");
  } else if (level_of(extents, sizes) != Level::Step) {
    out.line("const lf::Index t = steps.first;");
    declare_sizes(out, schedule);
    declare_product(out, schedule, call, "const");
    out.line("frame.multiply(frame, product, steps);");
  } else {
    out.open("for (lf::Index t = steps.first; t < steps.last; ++t)");
    declare_sizes(out, schedule);
    declare_product(out, schedule, call, "const");
    out.line("frame.multiply(frame, product, {.first = t, .last = t + 1});");
    out.close();
  }
}

void emit_task(Writer& out, const Schedule& schedule, Phase phase, int position, int vector_bytes) {
  const Task& task = schedule.in(phase)[position];
  const std::string name = task_name(phase, position);
  if (const auto* nest = std::get_if<Nest>(&task)) {
    emit_cpu_nest(out, NestWalk(schedule, *nest, vector_bytes), phase, name);
    return;
  }
  out.open("static void {}(const lf::Frame& frame, lf::Steps steps)", name);
  if (const auto* routine = std::get_if<RoutineCall>(&task)) {
    emit_routine(out, schedule, *routine, Dialect::Cpu);
  } else if (const auto* host = std::get_if<HostCall>(&task)) {
    out.line("// line {}", schedule.loop.graph[host->results[0]].origin.line);
    out.line("frame.call_host(frame, {}, steps);", host->number);
  } else {
    emit_product(out, schedule, std::get<ProductCall>(task));
  }
  out.close();
  out.line("");
}

Premise premise_of(const Task& task) {
  return std::visit([](const auto& work) { return work.premise; }, task);
}

void emit_calls(Writer& out, const Schedule& schedule, Phase phase, std::string_view steps) {
  for (int i = 0; i < count_of(schedule.in(phase)); ++i) {
    std::vector<std::string> flags;
    for (const auto& [flag, holds] : premise_of(schedule.in(phase)[i])) {
      const Access& access = schedule.accesses[flag];
      flags.push_back(text("{{}, {}, {}}", access.slot, access.offset, holds ? "true" : "false"));
    }
    if (flags.empty()) {
      out.line("{}(frame, {});", task_name(phase, i), steps);
    } else {
      out.line("lf::run_where({{}}, {}, frame, {});", join(flags), task_name(phase, i), steps);
    }
  }
}

void emit_entries(Writer& out, const Schedule& schedule) {
  for (const Phase phase : {Phase::Setup, Phase::Begin, Phase::End, Phase::Finish}) {
    out.open("static void {}(const lf::Frame& frame)", name_of(phase));
    emit_calls(out, schedule, phase, "{.first = 0, .last = 1}");
    out.close();
    out.line("");
  }
  out.open("static void steps(const lf::Frame& frame)");
  emit_calls(out, schedule, Phase::Ahead, "{.first = 0, .last = frame.steps}");
  out.open("for (lf::Index t = 0; t < frame.steps; ++t)");
  emit_calls(out, schedule, Phase::Step, "{.first = t, .last = t + 1}");
  for (const auto& [carry, source] : schedule.trades) {
    out.line("lf::trade_memory(frame, {}, {});", carry, source);
  }
  out.close();
  emit_calls(out, schedule, Phase::Behind, "{.first = 0, .last = frame.steps}");
  out.close();
  out.line("");
  out.line("extern \"C\" const lf::Entries {} = {setup, begin, steps, end, finish};",
           kEntriesSymbol);
}

}  // namespace

std::string emit_cpu(const Schedule& schedule, int vector_bytes) {
  Writer out;
  for (const std::string_view header : {"abi.h", "vector.h", "math.h", "lanes.h"}) {
    out.paste(kernel_header(header));
  }
  paste_routines(out, schedule, Dialect::Cpu);
  out.line("");
  out.line("// The loop. Line numbers are those of its source.");
  out.line("");
  for (int index = 0; index < count_of(schedule.tasks); ++index) {
    const auto phase = static_cast<Phase>(index);
    for (int i = 0; i < count_of(schedule.in(phase)); ++i) {
      emit_task(out, schedule, phase, i, vector_bytes);
    }
  }
  emit_entries(out, schedule);
  return std::move(out).take();
}

}  // namespace loopfuse
