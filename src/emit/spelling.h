#pragma once

#include "emit/writer.h"
#include "schedule/nest_walk.h"

// How generated code names numbers, arrays and products.
namespace loopfuse {

/// What the source for a CPU and that for a GPU spell differently.
struct DialectInfo {
  std::string_view not_a_number;
  std::string_view infinity;
  std::string_view largest_index;
  std::string_view all_lanes;    // how many elements one statement covers
  std::string_view row_pointer;  // to row `row` of array {0}, of type {1}, at step {2}
};

const DialectInfo& info(Dialect dialect);

std::string_view spelling(Combine combine);

/// Hexadecimal, so that no digit is lost.
std::string literal(double number, DType dtype, Dialect dialect);

/// The value that `combine` starts from.
std::string identity(Combine combine, DType dtype, Dialect dialect);

/// An extent or a stride: a number, times the variables that `declare_sizes` declares.
std::string spell_size(const Schedule& schedule, int64_t size);

/// Declares the value that each of the loop's extents has at step `t`.
void declare_sizes(Writer& out, const Schedule& schedule);

/// Likewise on a GPU, for those extents that have a value in `phase`.
void declare_device_sizes(Writer& out, const Schedule& schedule, Phase phase,
                          std::string_view step);

/// The terms to add to an offset that only a run knows, each after its plus sign.
std::string sized_terms(const Schedule& schedule, const Ints& offsets);

/// The number of lanes in use.
std::string_view lanes_of(const NestWalk& walk);

/// The variable that points at a slot's current row.
std::string pointer_to(const NestWalk& walk, int slot);

/// Declares those variables for step `t` of row `row`. The `constant` slots get pointers to const.
void declare_pointers(Writer& out, const NestWalk& walk, const std::set<int>& constant = {});

/// The element that the first `loops` loops have reached; by default, all of them. Loop number
/// `axis` counts in the variable `i<axis>`.
std::string address_of(const NestWalk& walk, const Access& access, bool next_step = false,
                       int loops = -1);

/// What that adds to the pointer, each term after its plus sign.
std::string offset_terms(const NestWalk& walk, const Access& access, int loops = -1);

/// Writes the call's lf::Product as a variable named `product`.
void declare_product(Writer& out, const Schedule& schedule, const ProductCall& call,
                     std::string_view specifiers);

}  // namespace loopfuse
