#pragma once

#include "kernels/vector.h"

namespace lf {
namespace {

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

/// Walks the rows of a matrix that is stacked over the steps and batch rows of a frame.
template <class T>
class Walk {
 public:
  struct Axis {
    Index count;
    Index stride;
  };

  Walk(T* first, Axis inner, Axis middle = {1, 0}, Index outer_stride = 0)
      : first_(first), inner_(inner), middle_(middle), outer_stride_(outer_stride) {}

  T* next() {
    T* row = first_ + outer_at_ * outer_stride_ + middle_at_ * middle_.stride +
             inner_at_ * inner_.stride;
    if (++inner_at_ == inner_.count) {
      inner_at_ = 0;
      if (++middle_at_ == middle_.count) {
        middle_at_ = 0;
        ++outer_at_;
      }
    }
    return row;
  }

  [[nodiscard]] Walk skipping(Index rows, Index columns_offset = 0) const {
    Walk moved = *this;
    moved.first_ += columns_offset;
    if (rows > 0) {
      const Index position =
          (outer_at_ * middle_.count + middle_at_) * inner_.count + inner_at_ + rows;
      moved.inner_at_ = position % inner_.count;
      moved.middle_at_ = position / inner_.count % middle_.count;
      moved.outer_at_ = position / inner_.count / middle_.count;
    }
    return moved;
  }

 private:
  T* first_;
  Axis inner_;
  Axis middle_;
  Index outer_stride_;
  Index inner_at_ = 0;
  Index middle_at_ = 0;
  Index outer_at_ = 0;
};

/// The rows or columns of a matrix, which are `stride` apart within a run.
template <class T>
Walk<T> lines(T* first, Index count, Index stride, const Folds& folds) {
  if (folds.run == 0) {
    return {first, {count, stride}};
  }
  return {first, {folds.run, stride}, {folds.runs, folds.run_stride}, folds.group_stride};
}

/// Rows of a left operand, and the distance between their terms.
template <class T>
struct Left {
  Walk<T> rows;
  Index term_stride;
};

}  // namespace
}  // namespace lf
