#pragma once

#include "ir/loop.h"
#include "kernels/abi.h"

namespace loopfuse {

/// A tensor of the front end. Strides are in elements. Null data stands for no tensor.
struct Buffer {
  void* data = nullptr;
  Ints strides = {};
};

/// Where a port's elements are, for each step and row. Strides are in bytes.
struct Layout {
  char* data = nullptr;
  int64_t step = 0;
  int64_t row = 0;
  Ints strides = {};       // within a row; empty if a kernel can use it as it is
  int64_t first_step = 0;  // which step and row `data` points at
  int64_t first_row = 0;

  [[nodiscard]] lf::Array from(int64_t t, int64_t r) const {
    return {data + (t - first_step) * step + (r - first_row) * row, step, row};
  }
};

Layout layout_of(const Buffer& buffer, const Port& port, const Node& node);

/// Layouts for `ports`, of which the first ones are `buffers` and the rest are left empty.
std::vector<Layout> layouts_of(const std::vector<Buffer>& buffers, const std::vector<Port>& ports,
                               const Graph& graph);

/// Copies some steps and rows of `node` between arrays; empty strides mean contiguous rows.
void copy_rows(const lf::Array& to, const Ints& to_strides, const lf::Array& from,
               const Ints& from_strides, const Node& node, int64_t steps, int64_t rows);

}  // namespace loopfuse
