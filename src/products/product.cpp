// Matrix products from register tiles. This file is built once per instruction set, so it and the
// headers beside it must define nothing that the linker could share between the builds.

#include "products/product.h"

#include "products/packing.h"

namespace lf {
namespace {

constexpr Index kDepth = 256;        // terms per pass when the right operand is packed on the fly
constexpr Index kPackedDepth = 512;  // and when it was packed ahead
constexpr Index kScratchColumnBytes = 1024;
constexpr Index kBand = 16 * kTileRows;  // rows of the left operand per pass
constexpr Index kFoldedBand = 4 * kTileRows;

bool is_folded(const Matrices& of) { return of.row_folds.run != 0 || of.column_folds.run != 0; }

/// One member's share of one matrix of a batched product.
template <class T>
class Multiplier {
 public:
  using K = Tiles<T>;

  Multiplier(const Frame& frame, const Product& product, Steps steps, const Share& share,
             Index matrix, Index first_row)
      : frame_(frame),
        p_(product),
        steps_(steps),
        share_(share),
        matrix_(matrix),
        first_row_(first_row),
        rows_(product.by_row ? 1 : frame.rows) {}

  void run() {
    if (p_.mode == ProductMode::Pack) {
      pack_weights();
    } else if (p_.mode == ProductMode::Packed) {
      multiply_packed();
    } else if (p_.mode == ProductMode::Sum && !is_folded(p_.a) && !is_folded(p_.b)) {
      multiply(steps_.first, 0, stacked_rows() * p_.k);
    } else {
      for (Index t = steps_.first; t < steps_.last; ++t) {
        for (Index row = 0; row < rows_; ++row) {
          multiply(t, row, p_.k);
        }
      }
    }
  }

 private:
  static constexpr Index kBlock = kScratchColumnBytes / sizeof(T);
  static_assert(kBlock <= FoldedColumns<T>::kMost && kDepth <= FoldedColumns<T>::kMost);

  struct Portion {
    Index first_row, rows, first_column, last_column;
  };

  /// The part of the right operand that is packed.
  struct Block {
    Index t, row;
    Index k, depth;
    Index j = 0, columns = 0;
  };

  [[nodiscard]] Index stacked_rows() const { return (steps_.last - steps_.first) * rows_; }

  /// Members take whole panels where there are enough, so that each keeps its own weights in cache.
  [[nodiscard]] Portion my_portion(Index rows) const {
    const Member member = share_.member;
    if (member.count == 1) {
      return {0, rows, 0, p_.n};
    }
    const auto cut = [&](Index total, Index next) {
      return total * (member.number + next) / member.count;
    };
    const Index panels = ceil_div(p_.n, K::kPanel);
    const bool by_panels = panels >= min(rows / kTileRows, 4 * member.count);
    if (p_.mode == ProductMode::Pack || (by_panels && !is_folded(p_.c))) {
      return {0, rows, cut(panels, 0) * K::kPanel, min(p_.n, cut(panels, 1) * K::kPanel)};
    }
    // The rows of a folded result overlap, but only within a group.
    const Index group = is_folded(p_.c) ? p_.c.row_folds.run * p_.c.row_folds.runs : 1;
    const Index first = cut(rows / group, 0) * group;
    return {first, cut(rows / group, 1) * group - first, 0, p_.n};
  }

  [[nodiscard]] T* origin(const Matrices& of, Index t, Index row) const {
    const Array& array = frame_.arrays[of.array];
    return reinterpret_cast<T*>(array.data + t * array.step + (first_row_ + row) * array.row) +
           of.offset + matrix_ * of.batch;
  }

  /// Walks `count` lines of this row's matrix, then on through the later rows and steps.
  [[nodiscard]] Walk<T> stacked(const Matrices& of, Index t, Index row, Index count,
                                Index stride) const {
    const Array& array = frame_.arrays[of.array];
    constexpr Index kSize = sizeof(T);
    return {origin(of, t, row), {count, stride}, {rows_, array.row / kSize}, array.step / kSize};
  }

  void pack_weights() {
    const Portion part = my_portion(p_.k);
    const Walk<T> b = stacked(p_.b, 0, 0, p_.k, p_.b.row);
    for (Index j = part.first_column; j < part.last_column; j += K::kPanel) {
      const Index columns = min(K::kPanel, p_.n - j);
      Packing<T>::pack(origin(p_.c, 0, 0) + j * p_.k, K::padded(columns),
                       b.skipping(0, j * p_.b.column), p_.b.column, p_.k, columns);
    }
  }

  void multiply_packed() {
    const Portion part = my_portion(stacked_rows() * p_.m);
    const Walk<T> a = stacked(p_.a, steps_.first, 0, p_.m, p_.a.row).skipping(part.first_row);
    const Walk<T> c = stacked(p_.c, steps_.first, 0, p_.m, p_.c.row).skipping(part.first_row);
    const Index panels = ceil_div(part.last_column - part.first_column, K::kPanel);
    for (Index k = 0; k < p_.k; k += kPackedDepth) {
      const Left<T> left{a.skipping(0, k * p_.a.column), p_.a.column};
      for (Index i = 0; i < panels; ++i) {
        const Index j = part.first_column + (share_.backwards ? panels - 1 - i : i) * K::kPanel;
        const Index columns = min(K::kPanel, p_.n - j);
        const T* panel = origin(p_.b, 0, 0) + j * p_.k + k * K::padded(columns);
        K::multiply_panel(c.skipping(0, j), left, panel, part.rows, columns,
                          min(kPackedDepth, p_.k - k), k > 0);
      }
    }
  }

  /// A product whose `terms` may run on through later rows and steps.
  void multiply(Index t, Index row, Index terms) {
    const Portion part = my_portion(p_.m);
    const Index band = is_folded(p_.a) || is_folded(p_.c) ? kFoldedBand : kBand;
    // With one band, each panel is used at once, while it is in the nearest cache.
    const bool has_one_band = part.rows <= band;
    const Index width = has_one_band ? K::kPanel : kBlock;
    const Index even_depth = ceil_div(terms, ceil_div(terms, kDepth));
    for (Index k = 0; k < terms && part.rows > 0; k += even_depth) {
      Block block{.t = t, .row = row, .k = k, .depth = min(even_depth, terms - k)};
      const Left<T> first_band = left_band(block, part.first_row, min(band, part.rows));
      for (block.j = part.first_column; block.j < part.last_column; block.j += width) {
        block.columns = min(width, part.last_column - block.j);
        pack_right(block);
        for (Index i = 0; i < part.rows; i += band) {
          const Index rows = min(band, part.rows - i);
          const bool is_ready = has_one_band || (i == 0 && block.j == part.first_column);
          const Left<T> left = is_ready ? first_band : left_band(block, part.first_row + i, rows);
          multiply_band(block, left, part.first_row + i, rows);
        }
      }
    }
  }

  void pack_right(const Block& block) const {
    for (Index j = 0; j < block.columns; j += K::kPanel) {
      const Index columns = min(K::kPanel, block.columns - j);
      T* panel = panels_ + j * block.depth;
      if (is_folded(p_.b)) {
        FoldedColumns<T>(origin(p_.b, block.t, block.row), p_.b, p_.k, block.j + j, columns)
            .copy_to(panel, K::padded(columns), block.k, block.depth);
      } else {
        const Walk<T> b = stacked(p_.b, block.t, block.row, p_.k, p_.b.row);
        Packing<T>::pack(panel, K::padded(columns),
                         b.skipping(block.k, (block.j + j) * p_.b.column), p_.b.column, block.depth,
                         columns);
      }
    }
  }

  [[nodiscard]] Left<T> left_band(const Block& block, Index first, Index rows) const {
    if (!is_folded(p_.a)) {
      const Walk<T> a = stacked(p_.a, block.t, block.row, p_.k, p_.a.column);
      return evenly_spaced(a.skipping(block.k, first * p_.a.row), rows, block.depth);
    }
    const Index pitch = K::padded(block.depth) + K::kWidth;
    FoldedColumns<T>(origin(p_.a, block.t, block.row), p_.a, p_.m, block.k, block.depth)
        .copy_to(band_, pitch, first, rows);
    return {{band_, {rows, pitch}}, 1};
  }

  void multiply_band(const Block& block, const Left<T>& left, Index first, Index rows) const {
    const auto multiply_into = [&](const Walk<T>& c, bool add) {
      for (Index j = 0; j < block.columns; j += K::kPanel) {
        K::multiply_panel(c.skipping(0, j), left, panels_ + j * block.depth, rows,
                          min(K::kPanel, block.columns - j), block.depth, add);
      }
    };
    if (!is_folded(p_.c)) {
      multiply_into(stacked(p_.c, block.t, block.row, p_.m, p_.c.row).skipping(first, block.j),
                    block.k > 0 || p_.mode != ProductMode::Plain);
      return;
    }
    constexpr Index kPitch = kBlock + K::kWidth;
    multiply_into({sums_, {rows, kPitch}}, /*add=*/false);
    FoldedColumns<T>(origin(p_.c, block.t, block.row), p_.c, p_.m, block.j, block.columns)
        .add_from(sums_, kPitch, first, rows);
  }

  /// A band of the left operand with a constant distance between terms: in place if it has one
  /// that the cache tolerates, otherwise a copy.
  [[nodiscard]] Left<T> evenly_spaced(Walk<T> terms, Index rows, Index depth) const {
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
    Packing<T>::pack(band_, pitch, terms, p_.a.row, depth, rows);
    return {{band_, {rows, 1}}, pitch};
  }

  const Frame& frame_;
  const Product& p_;
  Steps steps_;
  const Share& share_;
  Index matrix_;
  Index first_row_;
  Index rows_;
  // The parts of the scratch memory, each with a vector to spare.
  T* panels_ = reinterpret_cast<T*>(share_.scratch);
  T* band_ = panels_ + kBlock * kDepth + K::kWidth;
  T* sums_ = band_ + (kBand + K::kWidth) * (kDepth + K::kWidth);
};

}  // namespace

void LOOPFUSE_PRODUCT_KERNELS(const Frame& frame, const Product& product, Steps steps,
                              const Share& share) {
  for (Index row = 0; row < (product.by_row ? frame.rows : 1); ++row) {
    for (Index matrix = 0; matrix < product.batch; ++matrix) {
      if (product.element_bytes == 4) {
        Multiplier<float>(frame, product, steps, share, matrix, row).run();
      } else {
        Multiplier<double>(frame, product, steps, share, matrix, row).run();
      }
    }
  }
}

}  // namespace lf
