#include "runtime/layout.h"

#include <algorithm>
#include <cstring>

#include "ir/error.h"

namespace loopfuse {
namespace {

struct CopyAxis {
  int64_t extent;
  int64_t to;
  int64_t from;
};

template <class T>
void copy_line(char* to, const char* from, const CopyAxis& axis) {
  if (axis.to == sizeof(T) && axis.from == sizeof(T)) {
    std::memcpy(to, from, axis.extent * sizeof(T));
    return;
  }
  for (int64_t i = 0; i < axis.extent; ++i) {
    std::memcpy(to + i * axis.to, from + i * axis.from, sizeof(T));
  }
}

void copy_axes(char* to, const char* from, std::span<const CopyAxis> axes, int64_t element_bytes) {
  if (axes.size() > 1) {
    for (int64_t i = 0; i < axes[0].extent; ++i) {
      copy_axes(to + i * axes[0].to, from + i * axes[0].from, axes.subspan(1), element_bytes);
    }
  } else if (element_bytes == 1) {
    copy_line<uint8_t>(to, from, axes[0]);
  } else if (element_bytes == 4) {
    copy_line<uint32_t>(to, from, axes[0]);
  } else {
    copy_line<uint64_t>(to, from, axes[0]);
  }
}

}  // namespace

Layout layout_of(const Buffer& buffer, const Port& port, const Node& node) {
  if (buffer.data == nullptr) {
    return {};
  }
  const int64_t size = size_of(node.dtype);
  const int lead = port.level == Level::Step ? 1 : 0;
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

std::vector<Layout> layouts_of(const std::vector<Buffer>& buffers, const std::vector<Port>& ports,
                               const Graph& graph) {
  std::vector<Layout> layouts(ports.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    layouts.at(i) = layout_of(buffers[i], ports[i], graph[ports[i].node]);
  }
  return layouts;
}

void copy_rows(const lf::Array& to, const Ints& to_strides, const lf::Array& from,
               const Ints& from_strides, const Node& node, int64_t steps, int64_t rows) {
  const int64_t size = size_of(node.dtype);
  const Ints contiguous = contiguous_strides(node.shape);
  std::vector<CopyAxis> axes{{steps, to.step, from.step}, {rows, to.row, from.row}};
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (node.shape[axis] != 1) {
      axes.push_back({node.shape[axis],
                      to_strides.empty() ? contiguous[axis] * size : to_strides[axis],
                      from_strides.empty() ? contiguous[axis] * size : from_strides[axis]});
    }
  }
  copy_axes(to.data, from.data, axes, size);
}

}  // namespace loopfuse
