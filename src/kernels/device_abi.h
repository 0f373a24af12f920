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

/// How often the blocks of a crew have reached its barrier. Each count has a cache line to itself.
struct alignas(128) Arrivals {
  unsigned count;
};

/// The start of a generated kernel's one parameter. An Array for each slot in use follows it.
struct Launch {
  Part part;
  Fault* fault;
  Arrivals* arrivals;  // one for each crew, starting at zero
};

/// For how many steps ahead a block has begun to fetch its inputs.
constexpr int kFetchedAhead = 3;

/// How a crew of blocks holds a k by n weight. A column belongs to the block that has its position
/// within `period`. A block's columns are dealt out among groups of threads, and each column's
/// terms among the lanes of a group. A thread keeps its first elements in registers and the next in
/// shared memory, and reads any others anew at each step.
struct Holding {
  int k, n;
  int period;
  int positions;  // for each block
  int threads;    // of a block
  int lanes;
  int terms, columns;           // for each thread
  int in_registers, in_shared;  // likewise
  int offset;                   // in bytes of shared memory
  int sums_offset;              // likewise, of where the warps of a group meet
};

/// Rows whose sums over several warps are finished together.
constexpr int kRowsPerMeeting = 8;

constexpr int kMostUploaded = 256;

/// The parameter of the kernel that writes sizes from the host, one for each step, into every row.
/// Unlike a copy, a launch does not wait for the work before it.
struct Upload {
  Array to;
  Index steps;
  Index rows;
  Index values[kMostUploaded];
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
