#include "emit/spelling.h"

#include <cmath>
#include <limits>
#include <sstream>

#include "ir/text.h"

namespace loopfuse {
namespace {

constexpr DialectInfo kCpu{.not_a_number = "__builtin_nan(\"\")",
                           .infinity = "__builtin_inf()",
                           .largest_index = "__LONG_LONG_MAX__",
                           .all_lanes = "V::count",
                           .row_pointer = "array{0}.at<{1}>({2}, row)"};

// NVRTC lacks GCC's built-ins.
constexpr DialectInfo kCuda{.not_a_number = "lf::not_a_number()",
                            .infinity = "lf::infinity()",
                            .largest_index = "lf::kLargestIndex",
                            .all_lanes = "1",
                            .row_pointer = "lf::at<{1}>(frame.array{0}, {2}, row)"};

std::string initializer(const lf::Folds& of) {
  return text("{{}, {}, {}, {}}", of.run, of.run_stride, of.runs, of.group_stride);
}

std::string initializer(const Schedule& schedule, const lf::Matrices& of, const Ints& offsets) {
  const bool is_folded = of.row_folds.run != 0 || of.column_folds.run != 0;
  const std::string folds =
      is_folded ? text(", {}, {}", initializer(of.row_folds), initializer(of.column_folds)) : "";
  return text("{{}, {}{}, {}, {}, {}{}}", of.array, of.offset, sized_terms(schedule, offsets),
              spell_size(schedule, of.batch), spell_size(schedule, of.row),
              spell_size(schedule, of.column), folds);
}

}  // namespace

const DialectInfo& info(Dialect dialect) { return dialect == Dialect::Cpu ? kCpu : kCuda; }

std::string_view spelling(Combine combine) {
  constexpr std::string_view kNames[] = {"lf::Assign", "lf::Add", "lf::Max", "lf::Multiply"};
  return kNames[static_cast<int>(combine)];
}

std::string literal(double number, DType dtype, Dialect dialect) {
  const DialectInfo& extremes = info(dialect);
  std::ostringstream digits;
  digits.imbue(std::locale::classic());
  if (std::isnan(number)) {
    digits << extremes.not_a_number;
  } else if (std::isinf(number)) {
    digits << (number < 0 ? "-" : "")
           << (is_float(dtype) ? extremes.infinity : extremes.largest_index);
  } else if (is_float(dtype)) {
    digits << std::hexfloat << number;
  } else {
    digits << static_cast<int64_t>(number);
  }
  return text("({}){}", c_type(dtype), digits.str());
}

std::string identity(Combine combine, DType dtype, Dialect dialect) {
  constexpr double kIdentities[] = {0, 0, -std::numeric_limits<double>::infinity(), 1};
  return literal(kIdentities[static_cast<int>(combine)], dtype, dialect);
}

std::string spell_size(const Schedule& schedule, int64_t size) {
  const auto [fixed, extents] = factors_of(schedule.loop.graph.extents(), size);
  std::vector<std::string> factors;
  if (fixed != 1 || extents.empty()) {
    factors.push_back(text("{}", fixed));
  }
  for (const int extent : extents) {
    factors.push_back(text("size{}", extent));
  }
  return join(factors, " * ");
}

void declare_sizes(Writer& out, const Schedule& schedule) {
  for (int i = 0; i < count_of(schedule.extent_slots); ++i) {
    out.line("const lf::Index size{} = lf::size_at(frame, {}, t) + {};", i,
             schedule.extent_slots[i], schedule.loop.graph.extents()[i].offset);
  }
}

void declare_device_sizes(Writer& out, const Schedule& schedule, Phase phase,
                          std::string_view step) {
  for (int i = 0; i < count_of(schedule.extent_slots); ++i) {
    const Extent& extent = schedule.loop.graph.extents()[i];
    if (extent.level != Level::Step || is_per_step(phase)) {
      out.line(
          "[[maybe_unused]] const lf::Index size{} = *lf::at<lf::Index>(frame.array{}, {}, 0) + "
          "{};",
          i, schedule.extent_slots[i], step, extent.offset);
    }
  }
}

std::string sized_terms(const Schedule& schedule, const Ints& offsets) {
  std::string terms;
  for (const int64_t offset : offsets) {
    terms += " + " + spell_size(schedule, offset);
  }
  return terms;
}

std::string_view lanes_of(const NestWalk& walk) {
  return walk.has_partial_vector() ? "n" : info(walk.dialect()).all_lanes;
}

std::string pointer_to(const NestWalk& walk, int slot) {
  return identifier(walk.schedule().slots[slot].name, "p", slot);
}

void declare_pointers(Writer& out, const NestWalk& walk, const std::set<int>& constant) {
  const auto declare = [&](int slot, std::string_view suffix, std::string_view step) {
    const std::string_view type = c_type(walk.schedule().slots[slot].dtype);
    out.line("{}auto* const {}{} = {};", constant.contains(slot) ? "const " : "",
             pointer_to(walk, slot), suffix,
             text(info(walk.dialect()).row_pointer, slot, type, step));
  };
  for (const int slot : walk.slots()) {
    declare(slot, "", "t");
  }
  for (const Store& store : walk.nest().stores) {
    if (store.next_step) {
      declare(store.target.slot, "_next", "t + 1");
    }
  }
}

std::string address_of(const NestWalk& walk, const Access& access, bool next_step, int loops) {
  return pointer_to(walk, access.slot) + (next_step ? "_next" : "") +
         offset_terms(walk, access, loops);
}

std::string offset_terms(const NestWalk& walk, const Access& access, int loops) {
  std::string sum = access.offset != 0 ? text(" + {}", access.offset) : "";
  sum += sized_terms(walk.schedule(), access.sized_offsets);
  for (int axis = 0; axis < (loops < 0 ? walk.innermost() + 1 : loops); ++axis) {
    if (const int64_t stride = walk.stride_along(access, axis); stride != 0) {
      sum += stride == 1 ? text(" + i{}", axis)
                         : text(" + i{} * {}", axis, spell_size(walk.schedule(), stride));
    }
  }
  return sum;
}

void declare_product(Writer& out, const Schedule& schedule, const ProductCall& call,
                     std::string_view specifiers) {
  constexpr std::string_view kModes[] = {"Pack", "Packed", "Plain", "Add", "Sum"};
  const lf::Product& p = call.product;
  if (const int line = schedule.loop.graph[call.node].origin.line; line != 0) {
    out.line("// line {}", line);
  }
  out.line("{} lf::Product product = {", specifiers);
  out.line("    .mode = lf::ProductMode::{}, .element_bytes = {},",
           kModes[static_cast<int>(p.mode)], p.element_bytes);
  out.line("    .batch = {}, .m = {}, .n = {}, .k = {},", spell_size(schedule, p.batch),
           spell_size(schedule, p.m), spell_size(schedule, p.n), spell_size(schedule, p.k));
  out.line("    .a = {}, .b = {}, .c = {}{}};", initializer(schedule, p.a, call.sized_offsets[0]),
           initializer(schedule, p.b, call.sized_offsets[1]), initializer(schedule, p.c, {}),
           p.by_row ? ", .by_row = true" : "");
}

}  // namespace loopfuse
