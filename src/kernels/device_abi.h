#pragma once

#include "kernels/abi.h"

// What the CUDA runtime and generated kernels agree on.
namespace lf {

struct Range {
  Index first;
  Index last;
};

/// Some steps of some rows.
struct Part {
  Range steps;
  Range rows;
};

/// The start of a generated kernel's one parameter. An Array for each slot in use follows it.
struct Launch {
  Part part;
  Fault* fault;
  unsigned long long* arrivals;  // of blocks at the barriers of a cooperative grid; starts at zero
};

constexpr int kMostCopyAxes = 16;

/// The parameter of the kernel that copies between strided arrays. Strides are in bytes.
struct Copy {
  struct Axis {
    Index extent;
    Index to;
    Index from;
  };

  char* to;
  const char* from;
  Index elements;
  int element_bytes;
  int rank;
  Axis axes[kMostCopyAxes];  // innermost first
};

}  // namespace lf
