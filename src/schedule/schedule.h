#pragma once

#include <array>
#include <set>
#include <variant>

#include "ir/demand.h"
#include "kernels/abi.h"
#include "schedule/access.h"
#include "schedule/phases.h"

namespace loopfuse {

enum class Storage : uint8_t {
  Input,
  Output,
  Shared,   // one copy
  Row,      // one per row, overwritten at each step
  History,  // one per row, which the steps update in place
  Chunk,    // one per row and step of a chunk
  Carry,    // like Chunk, and one more: step t reads entry t and writes entry t + 1
  Partial,  // one per thread, starting at zero; the runtime adds them up into a Shared total
};

/// An array that a kernel uses. The runtime provides its memory.
struct Slot {
  Storage storage = Storage::Row;
  DType dtype = DType::Float32;
  int64_t elements = 0;   // per row
  int link = -1;          // the port of an Input or Output; the slot of a Partial's total
  bool by_terms = false;  // a Partial that takes one term at a time, and so loses precision
  bool used = false;
  bool is_read_behind = false;
  bool is_kept_once = false;  // a Carry with a single entry; see carries.h
  std::string name = {};
};

struct Store {
  Id value = -1;
  Access target = {};
  Combine combine = Combine::Assign;
  bool clears = false;     // the target is first filled with the identity of `combine`
  bool next_step = false;  // the target is a carry's entry for the following step
  Id index = -1;           // for a scatter: moves each element by this times `index_stride`
  int64_t index_stride = 0;
};

/// Whether it adds to what earlier steps or rows have left.
inline bool is_total(const Store& store) {
  return store.combine != Combine::Assign && !store.clears;
}

/// Loops over one shape, in which `nodes` stay in registers.
struct Nest {
  Shape domain;  // without axes of extent one
  std::vector<Id> nodes;
  std::vector<Store> stores;
  Premise premise = {};  // without which it is skipped; see skipping.h
};

/// The time that a nest takes per row and step, roughly, in multiply-adds of a product.
inline int64_t operations_of(const Nest& nest, const Resizer& resize = {}) {
  constexpr int64_t kPerStatement = 4;  // an estimate: it loads and stores, unlike a product's
  return kPerStatement * (count_of(nest.nodes) + count_of(nest.stores)) *
         resize(element_count(nest.domain));
}

/// Then the divisor is checked, since PyTorch raises an error for zero.
inline bool divides_integers(const Node& node) {
  return (node.op == Op::Div || node.op == Op::Mod) && node.dtype == DType::Int64;
}

inline bool has_safe_divisor(const Graph& graph, const Node& division) {
  const Node& divisor = graph[division.operands[1]];
  return divisor.op == Op::Constant && divisor.number != 0;
}

/// Into how many calls of a routine, one for each column, a matrix's work is divided.
inline int64_t columns_of(const Graph& graph, const Node& routine, Dialect dialect) {
  switch (routine.op) {
    case Op::Order:
      return dialect == Dialect::Cpu ? 1 : graph[routine.operands[0]].shape[2];
    case Op::Cholesky:
    case Op::Lu:
      return 1;
    case Op::Segments:
      return routine.shape[1] * routine.shape[2];
    default:
      return routine.shape[2];
  }
}

/// The least work for which a thread is woken to share one task: a few microseconds of one core,
/// which is about what waking it takes.
inline constexpr int64_t kOperationsPerMember = 1 << 17;

struct ProductCall {
  lf::Product product;
  Id node;                                 // the product that it computes, or whose weight it packs
  std::array<Ints, 2> sized_offsets = {};  // of a and b; see Access
  Premise premise = {};
};

struct RoutineCall {
  Id node;
  Premise premise = {};
};

/// The results that one run of a host call gives.
struct HostCall {
  std::vector<Id> results;
  int number;  // among the schedule's
  Premise premise = {};
};

using Task = std::variant<Nest, ProductCall, RoutineCall, HostCall>;

template <class T>
using PerPhase = std::array<T, static_cast<size_t>(Phase::Finish) + 1>;

/// A loop as a list of tasks per phase, with a place in memory for every value.
struct Schedule {
  Loop loop;
  std::vector<Slot> slots;
  std::vector<Access> accesses;  // of each node
  PerPhase<std::vector<Task>> tasks;
  std::vector<HostCall> host_calls;
  std::vector<int> extent_slots;            // that hold the value of each of the graph's extents
  std::vector<std::pair<int, int>> trades;  // slots that swap their memory after each step

  [[nodiscard]] const std::vector<Task>& in(Phase phase) const {
    return tasks[static_cast<size_t>(phase)];
  }
};

inline int64_t bytes_of(const Slot& slot) { return slot.elements * size_of(slot.dtype); }

inline bool is_port(const Slot& slot) {
  return slot.storage == Storage::Input || slot.storage == Storage::Output;
}

inline const Port& port_of(const Loop& loop, const Slot& slot) {
  return (slot.storage == Storage::Input ? loop.inputs : loop.outputs)[slot.link];
}

inline bool is_shared(const Loop& loop, const Slot& slot) {
  return is_port(slot) ? port_of(loop, slot).level == Level::Shared
                       : slot.storage == Storage::Shared;
}

inline bool is_per_step(const Loop& loop, const Slot& slot) {
  if (is_port(slot)) {
    return port_of(loop, slot).level == Level::Step;
  }
  return slot.storage == Storage::Chunk || (slot.storage == Storage::Carry && !slot.is_kept_once);
}

std::set<int> slots_read_by(const Schedule& schedule, const Task& task);

/// The node that `id` equals element for element: it skips reshapes that only move unit axes.
Id skip_unit_reshapes(const Graph& graph, Id id);

Schedule make_schedule(Loop loop, Dialect dialect);

/// Such as "step_0". Generated code names its functions so.
std::string task_name(Phase phase, int position);

/// One line for each task.
std::string print(const Schedule& schedule);

}  // namespace loopfuse
