#include "bindings/convert.h"

#include <nanobind/stl/complex.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;

namespace loopfuse {
namespace {

Threads::ParallelFor parallel_for = nullptr;

Argument to_argument(nb::handle value) {
  if (value.is_none()) {
    return {};
  }
  if (nb::isinstance<nb::bool_>(value)) {
    return {nb::cast<bool>(value)};
  }
  if (nb::isinstance<nb::int_>(value)) {
    return {nb::cast<int64_t>(value)};
  }
  if (nb::isinstance<nb::float_>(value)) {
    return {nb::cast<double>(value)};
  }
  if (PyComplex_Check(value.ptr()) != 0) {
    return {nb::cast<std::complex<double>>(value)};
  }
  if (nb::isinstance<nb::str>(value)) {
    return {nb::cast<std::string>(value)};
  }
  if (nb::isinstance<nb::list>(value)) {
    std::vector<Argument> items;
    for (const nb::handle item : value) {
      items.push_back(to_argument(item));
    }
    return {std::move(items)};
  }
  return {TensorId{nb::cast<int>(value.attr("index"))}};
}

}  // namespace

Recording to_recording(nb::handle description) {
  Recording recording;
  for (const nb::handle tensor : description[0]) {
    recording.tensors.push_back({nb::cast<std::string>(tensor[0]), nb::cast<Shape>(tensor[1]),
                                 nb::cast<std::string>(tensor[2]), nb::cast<int>(tensor[3]),
                                 nb::cast<bool>(tensor[4])});
  }
  for (const nb::handle call : description[1]) {
    recording.calls.push_back({.op = nb::cast<std::string>(call[0]),
                               .results = nb::cast<std::vector<int>>(call[2]),
                               .grad_enabled = nb::cast<bool>(call[3]),
                               .line = nb::cast<int>(call[4]),
                               .target = nb::cast<int>(call[5]),
                               .is_movable = nb::cast<bool>(call[6]),
                               .can_be_hosted = nb::cast<bool>(call[7])});
    for (const nb::handle argument : call[1]) {
      recording.calls.back().arguments.emplace_back(nb::cast<std::string>(argument[0]),
                                                    to_argument(argument[1]));
    }
  }
  for (const nb::handle input : description[2]) {
    recording.inputs.push_back({nb::cast<int>(input[0]), static_cast<Role>(nb::cast<int>(input[1])),
                                nb::cast<int>(input[2]), nb::cast<bool>(input[3])});
  }
  recording.outputs = nb::cast<std::vector<int>>(description[3]);
  recording.splits_ties = nb::cast<bool>(description[4]);
  for (const nb::handle extent : description[5]) {
    recording.extents.push_back(
        {nb::cast<int64_t>(extent[0]), nb::cast<int>(extent[1]), nb::cast<bool>(extent[2])});
  }
  recording.may_split = true;
  return recording;
}

void* to_pointer(nb::handle address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has only integers
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(address));
}

Buffers to_buffers(nb::handle tensors) {
  Buffers buffers;
  for (const nb::handle tensor : tensors) {
    if (tensor.is_none()) {
      buffers.emplace_back();
      continue;
    }
    buffers.push_back({data_of(tensor), nb::cast<Ints>(tensor.attr("stride")()),
                       nb::cast<bool>(tensor.attr("is_complex")())});
  }
  return buffers;
}

Threads python_threads(int64_t threads) {
  return {parallel_for, parallel_for != nullptr ? threads : 1, [] {
            const nb::gil_scoped_acquire gil;
            return PyErr_CheckSignals() != 0;
          }};
}

void set_parallel_for(uintptr_t address) {
  parallel_for =
      reinterpret_cast<Threads::ParallelFor>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace loopfuse
