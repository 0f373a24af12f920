#pragma once

#include "products/walk.h"

namespace lf {
namespace {

constexpr int kTileRows = 6;  // with the vectors below, as many sums as registers hold
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;  // of 32 registers, 24 accumulate
#else
constexpr int kTileVectors = 2;  // of 16 registers, 12 accumulate
#endif

/// Products of a few rows and one packed panel, summed in registers.
template <class T>
struct Tiles {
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

  static Index padded(Index columns) { return ceil_div(columns, kWidth) * kWidth; }
};

}  // namespace
}  // namespace lf
