#pragma once

#include <optional>

#include "ir/graph.h"

namespace loopfuse {

/// Where a value's elements are within one row of a slot.
struct Access {
  int slot = -1;
  int64_t offset = 0;
  Ints strides = {};  // in elements, one per axis of the value
  /// More terms of the offset, which only a run knows. Their sum could not be taken apart again.
  Ints sized_offsets = {};

  bool operator==(const Access&) const = default;

  void advance(int64_t elements, const Extents& extents) {
    if (is_sized(extents, elements)) {
      sized_offsets.push_back(elements);
    } else {
      offset += elements;
    }
  }
};

/// The access of `view`, given that of its operand, or nothing if it needs a copy.
std::optional<Access> access_of_view(const Graph& graph, const Node& view, const Shape& operand,
                                     Access access);

/// Where the elements of the operand of a reduction, Permute or Reshape land, given the access of
/// its result. Nothing if strides cannot say it.
std::optional<Access> access_of_operand(const Graph& graph, const Node& node, const Access& access);

}  // namespace loopfuse
