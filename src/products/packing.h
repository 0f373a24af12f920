#pragma once

#include "products/tiles.h"

namespace lf {
namespace {

/// Copies blocks of an operand into the layout that tiles read.
template <class T>
struct Packing {
  using V = typename Tiles<T>::V;
  static constexpr Index kWidth = kLanes<V>;

  template <int Half, int... I>
  LF_INLINE V interleave(V a, V b, Sequence<I...> /*lanes*/) {
    return __builtin_shufflevector(a, b, (Half * kWidth / 2 + I / 2 + I % 2 * kWidth)...);
  }

  /// Copies a square of kWidth columns that are each contiguous, turning them into rows.
  static void transpose_square(T* to, Index to_stride, const T* from, Index from_stride) {
    V lines[kWidth];
#pragma GCC unroll 16
    for (Index i = 0; i < kWidth; ++i) {
      lines[i] = load<V>(from + i * from_stride);
    }
#pragma GCC unroll 4
    for (Index round = 1; round < kWidth; round *= 2) {
      V mixed[kWidth];
#pragma GCC unroll 8
      for (Index i = 0; i < kWidth / 2; ++i) {
        mixed[2 * i] = interleave<0>(lines[i], lines[i + kWidth / 2], count_to<kWidth>());
        mixed[2 * i + 1] = interleave<1>(lines[i], lines[i + kWidth / 2], count_to<kWidth>());
      }
#pragma GCC unroll 16
      for (Index i = 0; i < kWidth; ++i) {
        lines[i] = mixed[i];
      }
    }
#pragma GCC unroll 16
    for (Index i = 0; i < kWidth; ++i) {
      store(to + i * to_stride, lines[i]);
    }
  }

  /// Rows of inputs and tapes are short and far apart, which the processor does not foresee.
  LF_INLINE void prefetch(const T* row, Index columns) {
    for (Index j = 0; j < columns; j += 64 / sizeof(T)) {
      __builtin_prefetch(row + j);
    }
  }

  /// Copies `depth` rows of `columns` elements into rows of `pitch`, padding to whole vectors.
  static void pack(T* to, Index pitch, Walk<T> from, Index column_stride, Index depth,
                   Index columns) {
    Walk<T> ahead = from.skipping(kWidth);
    for (Index first = 0; first < depth; first += kWidth, to += kWidth * pitch) {
      const Index height = min(kWidth, depth - first);
      const T* rows[kWidth];
      bool adjacent = height == kWidth && column_stride != 1;
      for (Index i = 0; i < height; ++i) {
        rows[i] = from.next();
        if (column_stride == 1) {
          prefetch(ahead.next(), columns);
        }
        adjacent = adjacent && rows[i] == rows[0] + i;
      }
      Index done = 0;
      for (; adjacent && done + kWidth <= columns; done += kWidth) {
        transpose_square(to + done, pitch, rows[0] + done * column_stride, column_stride);
      }
      for (Index i = 0; i < height; ++i) {
        for (Index j = done; j < columns; j += kWidth) {
          const Index count = min(kWidth, columns - j);
          const T* source = rows[i] + j * column_stride;
          store(to + i * pitch + j, column_stride == 1
                                        ? load<V>(source, count)
                                        : load_strided<V>(source, column_stride, count));
        }
      }
    }
  }
};

/// Some columns of a folded matrix, which move to and from dense rows a vector at a time.
template <class T>
class FoldedColumns {
 public:
  static constexpr Index kMost = 256;

  FoldedColumns(T* origin, const Matrices& of, Index all_rows, Index first, Index count)
      : rows_(lines(origin, all_rows, of.row, of.row_folds)), stride_(of.column) {
    const Index run = of.column_folds.run != 0 ? of.column_folds.run : first + count;
    const Walk<T> columns = lines(origin, run, of.column, of.column_folds);
    for (Index done = 0; done < count;) {
      const Index lanes = min(min(kWidth, count - done), run - (first + done) % run);
      pieces_[count_++] = {done, columns.skipping(first + done).next() - origin, lanes};
      is_whole_ = is_whole_ && lanes == kWidth && stride_ == 1;
      done += lanes;
    }
  }

  /// May write up to a vector beyond the last row.
  void copy_to(T* dense, Index pitch, Index first_row, Index rows) const {
    Walk<T> walk = rows_.skipping(first_row);
    for (const T* end = dense + rows * pitch; dense != end; dense += pitch) {
      const T* row = walk.next();
      for (Index i = 0; i < count_; ++i) {
        store(dense + pieces_[i].dense, read(row, pieces_[i]));
      }
    }
  }

  void add_from(const T* dense, Index pitch, Index first_row, Index rows) const {
    Walk<T> walk = rows_.skipping(first_row);
    for (const T* end = dense + rows * pitch; dense != end; dense += pitch) {
      T* row = walk.next();
      for (Index i = 0; i < count_; ++i) {
        const Piece piece = pieces_[i];
        const V sum = read(row, piece) + load<V>(dense + piece.dense);
        if (stride_ == 1) {
          store(row + piece.folded, sum, piece.lanes);
        } else {
          store_strided(row + piece.folded, stride_, sum, piece.lanes);
        }
      }
    }
  }

 private:
  using V = typename Tiles<T>::V;
  static constexpr Index kWidth = kLanes<V>;

  struct Piece {
    Index dense;
    Index folded;
    Index lanes;
  };

  [[gnu::always_inline]] V read(const T* row, Piece piece) const {
    const T* from = row + piece.folded;
    if (is_whole_) {
      return load<V>(from);
    }
    return stride_ == 1 ? load<V>(from, piece.lanes) : load_strided<V>(from, stride_, piece.lanes);
  }

  Walk<T> rows_;
  Index stride_;
  Piece pieces_[kMost];
  Index count_ = 0;
  bool is_whole_ = true;
};

}  // namespace
}  // namespace lf
