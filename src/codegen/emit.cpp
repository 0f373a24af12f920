#include "codegen/emit.h"

#include "codegen/embedded.h"
#include "codegen/emit_nest.h"

namespace loopfuse {
namespace {

constexpr std::string_view kPhaseNames[] = {"setup",  "begin", "ahead", "step",
                                            "behind", "end",   "finish"};

std::string initializer(const lf::Folds& of) {
  return text("{{}, {}, {}, {}}", of.run, of.run_stride, of.runs, of.group_stride);
}

std::string initializer(const lf::Matrices& of) {
  const bool is_folded = of.row_folds.run != 0 || of.column_folds.run != 0;
  const std::string folds =
      is_folded ? text(", {}, {}", initializer(of.row_folds), initializer(of.column_folds)) : "";
  return text("{{}, {}, {}, {}, {}{}}", of.array, of.offset, of.batch, of.row, of.column, folds);
}

void emit_product(Writer& out, const ProductCall& call, const std::string& name) {
  out.open("static void {}(const lf::Frame& frame, lf::Steps steps)", name);
  declare_product(out, call, "static constexpr");
  out.line("frame.multiply(frame, product, steps);");
  out.close();
  out.line("");
}

void emit_calls(Writer& out, const Schedule& schedule, Phase phase, std::string_view steps) {
  for (int i = 0; i < count_of(schedule.in(phase)); ++i) {
    out.line("{}(frame, {});", task_name(phase, i), steps);
  }
}

void emit_entries(Writer& out, const Schedule& schedule) {
  for (const Phase phase : {Phase::Setup, Phase::Begin, Phase::End, Phase::Finish}) {
    out.open("static void {}(const lf::Frame& frame)", kPhaseNames[static_cast<int>(phase)]);
    emit_calls(out, schedule, phase, "{.first = 0, .last = 1}");
    out.close();
    out.line("");
  }
  out.open("static void steps(const lf::Frame& frame)");
  emit_calls(out, schedule, Phase::Ahead, "{.first = 0, .last = frame.steps}");
  out.open("for (lf::Index t = 0; t < frame.steps; ++t)");
  emit_calls(out, schedule, Phase::Step, "{.first = t, .last = t + 1}");
  out.close();
  emit_calls(out, schedule, Phase::Behind, "{.first = 0, .last = frame.steps}");
  out.close();
  out.line("");
  out.line("extern \"C\" const lf::Entries {} = {setup, begin, steps, end, finish};",
           kEntriesSymbol);
}

}  // namespace

std::string task_name(Phase phase, int position) {
  return text("{}_{}", kPhaseNames[static_cast<int>(phase)], position);
}

void declare_product(Writer& out, const ProductCall& call, std::string_view specifiers) {
  constexpr std::string_view kModes[] = {"Pack", "Packed", "Plain", "Add", "Sum"};
  const lf::Product& p = call.product;
  if (call.origin.line != 0) {
    out.line("// line {}", call.origin.line);
  }
  out.line("{} lf::Product product = {", specifiers);
  out.line("    .mode = lf::ProductMode::{}, .element_bytes = {},",
           kModes[static_cast<int>(p.mode)], p.element_bytes);
  out.line("    .batch = {}, .m = {}, .n = {}, .k = {},", p.batch, p.m, p.n, p.k);
  out.line("    .a = {}, .b = {}, .c = {}};", initializer(p.a), initializer(p.b), initializer(p.c));
}

std::string emit(const Schedule& schedule, int vector_bytes) {
  Writer out;
  for (const std::string_view header : {"abi.h", "vector.h", "math.h", "lanes.h"}) {
    out.paste(kernel_header(header));
  }
  out.line("");
  out.line("// The loop. Line numbers are those of its source.");
  out.line("");
  for (int index = 0; index < count_of(schedule.tasks); ++index) {
    const auto phase = static_cast<Phase>(index);
    for (int i = 0; i < count_of(schedule.in(phase)); ++i) {
      const Task& task = schedule.in(phase)[i];
      if (const auto* nest = std::get_if<Nest>(&task)) {
        emit_nest(out, schedule, *nest, task_name(phase, i), vector_bytes);
      } else {
        emit_product(out, std::get<ProductCall>(task), task_name(phase, i));
      }
    }
  }
  emit_entries(out, schedule);
  return std::move(out).take();
}

}  // namespace loopfuse
