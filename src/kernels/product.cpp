// Matrix products from register tiles. This file is built once per instruction set, so it must
// define nothing that the linker could share between the builds.

#include "kernels/vector.h"
#include "runtime/product_kernels.h"

namespace lf {
namespace {

constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;  // of 32 registers, 24 accumulate
#else
constexpr int kTileVectors = 2;  // of 16 registers, 12 accumulate
#endif
constexpr Index kDepth = 256;        // terms per pass when the right operand is packed on the fly
constexpr Index kPackedDepth = 512;  // and when it was packed ahead
constexpr Index kScratchColumnBytes = 1024;

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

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

/// Rows of a left operand, and the distance between their terms.
template <class T>
struct Left {
  Walk<T> rows;
  Index term_stride;
};

template <class T>
struct Kernels {
  using V = Vector<T, kVectorBytes / sizeof(T)>;
  static constexpr Index kWidth = kLanes<V>;
  static constexpr Index kPanel = kTileVectors * kWidth;

  struct Tile {
    const T* a[kTileRows];
    T* c[kTileRows];
    Index a_stride;
    const T* b;  // a packed panel
    Index depth;
    Index last_lanes;  // in use in the last vector of a row
    bool add;
  };

  template <int Rows, int Vectors>
  LF_INLINE void add_term(V (&sums)[Rows][Vectors], const T* const (&a)[Rows], Index at,
                          const T* b) {
    V right[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      right[j] = load<V>(b + j * kWidth);
    }
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const V left = splat<V>(a[i][at]);
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        sums[i][j] += left * right[j];
      }
    }
  }

  template <int Rows, int Vectors>
  static void multiply_tile(const Tile& tile) {
    // A small tile alternates between sets of sums, or it would wait on each multiply-add.
    constexpr int kSets = Rows * Vectors <= 2 ? 4 : (Rows * Vectors <= 4 ? 2 : 1);
    V sums[kSets][Rows][Vectors];
    const T* a[Rows];
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      a[i] = tile.a[i];
#pragma GCC unroll 16
      for (int j = 0; j < Vectors * kSets; ++j) {
        sums[j / Vectors][i][j % Vectors] = V{};
      }
    }
    const Index stride = tile.a_stride;
    const T* b = tile.b;
    Index at = 0;
    for (Index rounds = tile.depth / kSets; rounds > 0; --rounds) {
#pragma GCC unroll 4
      for (int set = 0; set < kSets; ++set, at += stride, b += Vectors * kWidth) {
        add_term(sums[set], a, at, b);
      }
    }
    for (Index rest = tile.depth % kSets; rest > 0; --rest, at += stride, b += Vectors * kWidth) {
      add_term(sums[0], a, at, b);
    }
    const bool add = tile.add;
    const Index last_lanes = tile.last_lanes;
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      T* c = tile.c[i];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        V sum = sums[0][i][j];
#pragma GCC unroll 4
        for (int set = 1; set < kSets; ++set) {
          sum += sums[set][i][j];
        }
        if (j + 1 < Vectors || last_lanes == kWidth) {
          store(c + j * kWidth, add ? sum + load<V>(c + j * kWidth) : sum);
        } else {
          store(c + j * kWidth, add ? sum + load<V>(c + j * kWidth, last_lanes) : sum, last_lanes);
        }
      }
    }
  }

  template <int... I>
  static void run_tile(Index rows, Index vectors, const Tile& tile, Sequence<I...> /*shapes*/) {
    static constexpr void (*kByShape[])(const Tile&) = {
        multiply_tile<I / kTileVectors + 1, I % kTileVectors + 1>...};
    kByShape[(rows - 1) * kTileVectors + vectors - 1](tile);
  }

  /// c (+)= a b for one packed panel of b.
  static void multiply_panel(Walk<T> c, Left<T> a, const T* panel, Index rows, Index columns,
                             Index depth, bool add) {
    const Index vectors = ceil_div(columns, kWidth);
    Tile tile;  // NOLINT(*-member-init): its rows are set as far as they are read
    tile.a_stride = a.term_stride;
    tile.b = panel;
    tile.depth = depth;
    tile.last_lanes = columns - (vectors - 1) * kWidth;
    tile.add = add;
    while (rows > 0) {
      // Two medium tiles are faster than a full one and a sliver.
      const bool ends_soon = rows > kTileRows && rows < kTileRows + kTileRows - 2;
      const Index height = ends_soon ? (rows + 1) / 2 : min(rows, kTileRows);
      for (Index i = 0; i < height; ++i) {
        tile.a[i] = a.rows.next();
        tile.c[i] = c.next();
      }
      run_tile(height, vectors, tile, count_to<kTileRows * kTileVectors>());
      rows -= height;
    }
  }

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

  /// Copies `depth` rows of `columns` elements into rows of `pitch`, padding to whole vectors.
  static void pack(T* to, Index pitch, Walk<T> from, Index column_stride, Index depth,
                   Index columns) {
    for (Index first = 0; first < depth; first += kWidth, to += kWidth * pitch) {
      const Index height = min(kWidth, depth - first);
      const T* rows[kWidth];
      bool adjacent = height == kWidth && column_stride != 1;
      for (Index i = 0; i < height; ++i) {
        rows[i] = from.next();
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

  static Index padded(Index columns) { return ceil_div(columns, kWidth) * kWidth; }
};

/// One member's share of one matrix of a batched product.
template <class T>
class Multiplier {
 public:
  using K = Kernels<T>;

  Multiplier(const Frame& frame, const Product& product, Steps steps, const Share& share,
             Index matrix)
      : frame_(frame), p_(product), steps_(steps), share_(share), matrix_(matrix) {}

  void run() {
    if (p_.mode == ProductMode::Pack) {
      pack_weights();
    } else if (p_.mode == ProductMode::Packed) {
      multiply_packed();
    } else if (p_.mode == ProductMode::Sum) {
      multiply(steps_.first, 0, stacked_rows() * p_.k);
    } else {
      for (Index t = steps_.first; t < steps_.last; ++t) {
        for (Index row = 0; row < frame_.rows; ++row) {
          multiply(t, row, p_.k);
        }
      }
    }
  }

 private:
  struct Part {
    Index first_row, rows, first_column, last_column;
  };

  [[nodiscard]] Index stacked_rows() const { return (steps_.last - steps_.first) * frame_.rows; }

  /// Members take whole panels where there are enough, so that each keeps its own weights in cache.
  [[nodiscard]] Part my_part(Index rows) const {
    if (share_.members == 1) {
      return {0, rows, 0, p_.n};
    }
    const Index panels = ceil_div(p_.n, K::kPanel);
    const auto cut = [&](Index total, Index next) {
      return total * (share_.member + next) / share_.members;
    };
    if (p_.mode == ProductMode::Pack || panels >= min(rows / kTileRows, 4 * share_.members)) {
      return {0, rows, cut(panels, 0) * K::kPanel, min(p_.n, cut(panels, 1) * K::kPanel)};
    }
    return {cut(rows, 0), cut(rows, 1) - cut(rows, 0), 0, p_.n};
  }

  [[nodiscard]] T* origin(const Matrices& of, Index t, Index row) const {
    const Array& array = frame_.arrays[of.array];
    return reinterpret_cast<T*>(array.data + t * array.step + row * array.row) + of.offset +
           matrix_ * of.batch;
  }

  /// Walks `count` lines of this row's matrix, then on through the later rows and steps.
  [[nodiscard]] Walk<T> stacked(const Matrices& of, Index t, Index row, Index count,
                                Index stride) const {
    const Array& array = frame_.arrays[of.array];
    constexpr Index kSize = sizeof(T);
    return {
        origin(of, t, row), {count, stride}, {frame_.rows, array.row / kSize}, array.step / kSize};
  }

  void pack_weights() {
    const Part part = my_part(p_.k);
    const Walk<T> b = stacked(p_.b, 0, 0, p_.k, p_.b.row);
    for (Index j = part.first_column; j < part.last_column; j += K::kPanel) {
      const Index columns = min(K::kPanel, p_.n - j);
      K::pack(origin(p_.c, 0, 0) + j * p_.k, K::padded(columns), b.skipping(0, j * p_.b.column),
              p_.b.column, p_.k, columns);
    }
  }

  void multiply_packed() {
    const Part part = my_part(stacked_rows() * p_.m);
    const Walk<T> a = stacked(p_.a, steps_.first, 0, p_.m, p_.a.row).skipping(part.first_row);
    const Walk<T> c = stacked(p_.c, steps_.first, 0, p_.m, p_.c.row).skipping(part.first_row);
    for (Index k = 0; k < p_.k; k += kPackedDepth) {
      const Left<T> left{a.skipping(0, k * p_.a.column), p_.a.column};
      for (Index j = part.first_column; j < part.last_column; j += K::kPanel) {
        const Index columns = min(K::kPanel, p_.n - j);
        const T* panel = origin(p_.b, 0, 0) + j * p_.k + k * K::padded(columns);
        K::multiply_panel(c.skipping(0, j), left, panel, part.rows, columns,
                          min(kPackedDepth, p_.k - k), k > 0);
      }
    }
  }

  /// A product whose `terms` may run on through later rows and steps.
  void multiply(Index t, Index row, Index terms) {
    constexpr Index kBlock = kScratchColumnBytes / sizeof(T);
    const Part part = my_part(p_.m);
    const Walk<T> a =
        stacked(p_.a, t, row, p_.k, p_.a.column).skipping(0, part.first_row * p_.a.row);
    const Walk<T> b = stacked(p_.b, t, row, p_.k, p_.b.row);
    const Walk<T> c = stacked(p_.c, t, row, p_.m, p_.c.row).skipping(part.first_row);
    auto* panels = reinterpret_cast<T*>(share_.scratch);
    const Index even_depth = ceil_div(terms, ceil_div(terms, kDepth));
    for (Index k = 0; k < terms; k += even_depth) {
      const Index depth = min(even_depth, terms - k);
      const bool add = k > 0 || p_.mode != ProductMode::Plain;
      for (Index block = part.first_column; block < part.last_column; block += kBlock) {
        const Index end = min(block + kBlock, part.last_column);
        for (Index j = block; j < end; j += K::kPanel) {
          const Index columns = min(K::kPanel, end - j);
          K::pack(panels + (j - block) * depth, K::padded(columns), b.skipping(k, j * p_.b.column),
                  p_.b.column, depth, columns);
        }
        constexpr Index kBand = 16 * kTileRows;
        for (Index i = 0; i < part.rows; i += kBand) {
          const Index rows = min(kBand, part.rows - i);
          const Left<T> left =
              evenly_spaced(a.skipping(k, i * p_.a.row), rows, depth, panels + kBlock * kDepth);
          for (Index j = block; j < end; j += K::kPanel) {
            K::multiply_panel(c.skipping(i, j), left, panels + (j - block) * depth, rows,
                              min(K::kPanel, end - j), depth, add);
          }
        }
      }
    }
  }

  /// A band of the left operand with a constant distance between terms: in place if it has one
  /// that the cache tolerates, otherwise copied to `spare`.
  Left<T> evenly_spaced(Walk<T> terms, Index rows, Index depth, T* spare) const {
    Walk<T> probe = terms;
    T* first = probe.next();
    const Index stride = depth > 1 ? probe.next() - first : 0;
    bool even = stride * sizeof(T) % 512 != 0 || depth == 1;
    for (Index k = 2; even && k < depth; ++k) {
      even = probe.next() == first + k * stride;
    }
    if (even) {
      return {{first, {rows, p_.a.row}}, stride};
    }
    const Index pitch = K::padded(rows) + K::kWidth;
    K::pack(spare, pitch, terms, p_.a.row, depth, rows);
    return {{spare, {rows, 1}}, pitch};
  }

  const Frame& frame_;
  const Product& p_;
  Steps steps_;
  const Share& share_;
  Index matrix_;
};

}  // namespace

void LOOPFUSE_PRODUCT_KERNELS(const Frame& frame, const Product& product, Steps steps,
                              const Share& share) {
  for (Index matrix = 0; matrix < product.batch; ++matrix) {
    if (product.element_bytes == 4) {
      Multiplier<float>(frame, product, steps, share, matrix).run();
    } else {
      Multiplier<double>(frame, product, steps, share, matrix).run();
    }
  }
}

}  // namespace lf
