#pragma once

// What the runtime and generated kernels agree on. Like all of this folder, it includes no system
// header, which keeps kernel builds short.
namespace lf {

using Index = long long;
using Bool = unsigned char;

/// A value's elements for each step and row of a frame. Strides are in bytes.
struct Array {
  char* data;
  Index step;
  Index row;

  template <class T>
  [[nodiscard]] T* at(Index t, Index r) const {
    return reinterpret_cast<T*>(data + t * step + r * row);
  }
};

/// Lines that are not evenly spaced, such as the pixels of a padded image. They come in runs of
/// `run`, and those in groups of `runs`. Zero for `run` means that they are evenly spaced.
struct Folds {
  Index run, run_stride;
  Index runs, group_stride;
};

/// A batch of matrices inside one row of an array. Strides are in elements.
struct Matrices {
  int array;
  Index offset;
  Index batch;
  Index row;
  Index column;
  Folds row_folds = {};
  Folds column_folds = {};
};

enum class ProductMode : unsigned char {
  Pack,    // c = b, in the layout that Packed reads
  Packed,  // c = a b, with one b for all rows
  Plain,   // c = a b
  Add,     // c += a b
  Sum,     // c += a b, with one c for all rows
};

/// a is m by k, b is k by n, and c is m by n.
struct Product {
  ProductMode mode;
  int element_bytes;
  Index batch, m, n, k;
  Matrices a, b, c;
  bool by_row = false;  // on a CPU: what the mode says of all rows holds for each row alone
};

enum class Fault : unsigned char { None, IndexOutOfRange, DivisionByZero, SingularMatrix };

/// Which of equal keys comes first.
enum class Ordering : unsigned char {
  Stable,       // the earlier one
  Unstable,     // as in PyTorch's `sort`
  TopK,         // as in PyTorch's `topk`
  UnsortedTopK  // likewise, with `sorted=False`
};

/// A line of keys, of which the positions of the first `count` in order are wanted.
struct Sorting {
  Ordering ordering;
  bool is_descending;
  bool is_float;
  int key_bytes;
  Index keys, stride, count;
};

/// The steps from `first` up to `last` of every row of a frame.
struct Steps {
  Index first;
  Index last;
};

/// One of several threads that share a task.
struct Member {
  Index number;
  Index count;
};

/// A block of rows during a chunk of steps.
struct Frame {
  Array* arrays;
  Index steps;
  Index rows;
  Fault* fault;
  void (*multiply)(const Frame&, const Product&, Steps);
  /// Calls a loop nest once for each member of the team that `work` per row and step can occupy.
  void (*share)(const Frame&, void (*nest)(const Frame&, Steps, Member), Steps, Index work);
  const void* team;  // the threads that may share one task, if any
  void (*sort)(const Sorting&, const void* keys, Index* positions);
  /// Has the front end run one of the schedule's host calls.
  void (*call_host)(const Frame&, int number, Steps);
  void* worker;
  Index lanes;  // that have a row of their own, if each of its rows is a group
};

/// The value of an extent at step `t`. One that changes with the step has none outside the steps.
inline Index size_at(const Frame& frame, int array, Index t) {
  const Array& values = frame.arrays[array];
  return values.data == nullptr ? 0 : *values.at<Index>(t, 0);
}

inline void trade_memory(const Frame& frame, int first, int second) {
  char* const data = frame.arrays[first].data;
  frame.arrays[first].data = frame.arrays[second].data;
  frame.arrays[second].data = data;
}

/// A kernel's entry points, in the order in which they run.
struct Entries {
  void (*setup)(const Frame&);   // once
  void (*begin)(const Frame&);   // per block of rows
  void (*steps)(const Frame&);   // per block of rows and chunk of steps
  void (*end)(const Frame&);     // per block of rows
  void (*finish)(const Frame&);  // once
};

}  // namespace lf
