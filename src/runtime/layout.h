#pragma once

#include "ir/loop.h"
#include "kernels/abi.h"
#include "runtime/resources.h"

namespace loopfuse {

inline constexpr int64_t kCacheLine = 64;

/// Where a port's elements are, for each step and row. Strides are in bytes.
struct Layout {
  char* data = nullptr;
  int64_t step = 0;
  int64_t row = 0;
  Ints strides = {};       // within a row; empty if a kernel can use it as it is
  int64_t first_step = 0;  // which step and row `data` points at
  int64_t first_row = 0;

  [[nodiscard]] char* at(int64_t t, int64_t r) const {
    return data + (t - first_step) * step + (r - first_row) * row;
  }
};

Layout layout_of(const Buffer& buffer, const Port& port, const Node& node);

/// Layouts for `ports`, of which the first ones are `buffers` and the rest are left empty.
std::vector<Layout> layouts_of(const Buffers& buffers, const std::vector<Port>& ports,
                               const Graph& graph, const Resizer& resize);

/// The same layout of `node`, with its strides spelled out.
Layout with_strides(Layout layout, const Node& node);

/// The type of a node, at the sizes of one run.
Node resized(const Node& node, const Resizer& resize);

/// The largest value that each extent of the loop has in a run.
Resizer sizes_of_run(const Loop& loop, const Buffers& inputs, int64_t steps);

/// A copy between two arrays of any strides.
struct StridedCopy {
  struct Axis {
    int64_t extent;
    int64_t to;  // strides, in bytes
    int64_t from;
  };

  char* to;
  const char* from;
  int64_t element_bytes;
  std::vector<Axis> axes;    // outermost first
  bool is_of_sizes = false;  // of an extent's values, which are in the host's memory on any device
};

/// The copy of some steps and rows of `node`. Each layout's `data` is its first element.
StridedCopy copy_of(const Layout& to, const Layout& from, const Node& node, int64_t steps,
                    int64_t rows);

}  // namespace loopfuse
