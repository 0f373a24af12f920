#include "runtime/layout.h"

#include <algorithm>

#include "ir/error.h"

namespace loopfuse {
namespace {

Buffer as_real(Buffer buffer, int time_axes) {
  for (int64_t& stride : buffer.strides) {
    stride *= 2;
  }
  buffer.strides.insert(buffer.strides.begin() + time_axes, 1);
  buffer.is_complex = false;
  return buffer;
}

}  // namespace

Layout layout_of(const Buffer& buffer, const Port& port, const Node& node) {
  if (buffer.data == nullptr) {
    return {};
  }
  const int64_t size = size_of(node.dtype);
  const int lead = port.level == Level::Step ? 1 : 0;
  if (buffer.is_complex) {
    return layout_of(as_real(buffer, lead), port, node);
  }
  expect(count_of(buffer.strides) == lead + node.rank(), "a tensor has the wrong rank");
  Layout layout{.data = static_cast<char*>(buffer.data),
                .step = lead != 0 ? buffer.strides[0] * size : 0};
  const Ints contiguous = contiguous_strides(node.shape);
  bool is_contiguous = true;
  for (int axis = 0; axis < node.rank(); ++axis) {
    const int64_t stride = buffer.strides[lead + axis];
    layout.strides.push_back(stride * size);
    is_contiguous = is_contiguous && (node.shape[axis] == 1 || stride == contiguous[axis]);
  }
  if (port.row_axis >= 0) {
    layout.row = layout.strides[port.row_axis] * node.shape[port.row_axis];
  }
  if (is_contiguous) {
    layout.strides.clear();
  }
  return layout;
}

std::vector<Layout> layouts_of(const Buffers& buffers, const std::vector<Port>& ports,
                               const Graph& graph, const Resizer& resize) {
  std::vector<Layout> layouts(ports.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    layouts.at(i) = layout_of(buffers[i], ports[i], resized(graph[ports[i].node], resize));
  }
  return layouts;
}

Layout with_strides(Layout layout, const Node& node) {
  if (layout.strides.empty()) {
    layout.strides = contiguous_strides(node.shape);
    for (int64_t& stride : layout.strides) {
      stride *= size_of(node.dtype);
    }
  }
  return layout;
}

Node resized(const Node& node, const Resizer& resize) {
  return {.dtype = node.dtype, .shape = resize(node.shape)};
}

Resizer sizes_of_run(const Loop& loop, const Buffers& inputs, int64_t steps) {
  Resizer resize;
  for (const Extent& extent : loop.graph.extents()) {
    const Buffer& buffer = inputs.at(extent.input);
    const auto* values = static_cast<const int64_t*>(buffer.data);
    int64_t largest = values[0];
    int64_t smallest = values[0];
    for (int64_t t = 1; t < steps && extent.level == Level::Step; ++t) {
      largest = std::max(largest, values[t * buffer.strides[0]]);
      smallest = std::min(smallest, values[t * buffer.strides[0]]);
    }
    if (extent.offset < 0 && smallest + extent.offset <= 0) {
      throw KernelFault(lf::Fault::IndexOutOfRange);
    }
    resize.replace(extent.witness, largest + extent.offset);
  }
  return resize;
}

StridedCopy copy_of(const Layout& to, const Layout& from, const Node& node, int64_t steps,
                    int64_t rows) {
  const Ints to_strides = with_strides(to, node).strides;
  const Ints from_strides = with_strides(from, node).strides;
  StridedCopy copy{to.data,
                   from.data,
                   size_of(node.dtype),
                   {{steps, to.step, from.step}, {rows, to.row, from.row}}};
  for (int axis = 0; axis < node.rank(); ++axis) {
    const StridedCopy::Axis inner{node.shape[axis], to_strides[axis], from_strides[axis]};
    StridedCopy::Axis& outer = copy.axes.back();
    if (outer.extent == 1 ||
        (outer.to == inner.to * inner.extent && outer.from == inner.from * inner.extent)) {
      outer = {outer.extent * inner.extent, inner.to, inner.from};  // one line runs through both
    } else if (inner.extent != 1) {
      copy.axes.push_back(inner);
    }
  }
  return copy;
}

}  // namespace loopfuse
