#pragma once

#include "kernels/math.h"

#define LF_ROUTINE inline

// How a loop nest moves values between memory and vectors, and combines them.
namespace lf {

LF_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
LF_INLINE double sqrt(double x) { return __builtin_sqrt(x); }

struct Assign {
  template <class V>
  LF_INLINE V apply(V /*old*/, V value) {
    return value;
  }
};

struct Add {
  template <class V>
  LF_INLINE V apply(V old, V value) {
    return old + value;
  }
};

struct Max {
  template <class V>
  LF_INLINE V apply(V old, V value) {
    return maximum(old, value);
  }
};

struct Multiply {
  template <class V>
  LF_INLINE V apply(V old, V value) {
    return old * value;
  }
};

template <int Distance, class V, int... I>
LF_INLINE V exchange(V x, Sequence<I...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (I ^ Distance)...);
}

/// Leaves the combination of all lanes in every lane.
template <class Combine, class V, int Distance = kLanes<V> / 2>
LF_INLINE V fold(V x) {
  if constexpr (Distance == 0) {
    return x;
  } else {
    const V folded = Combine::apply(x, exchange<Distance>(x, count_to<kLanes<V>>()));
    return fold<Combine, V, Distance / 2>(folded);
  }
}

template <int First, class V, int... I>
LF_INLINE V every_other(V a, V b, Sequence<I...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (First + 2 * I)...);
}

/// With as many vectors as lanes, lane i becomes the combination of all lanes of vector i.
template <class Combine, int Count, class V>
LF_INLINE V fold_each(const V* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const V low = fold_each<Combine, Count / 2>(vectors);
    const V high = fold_each<Combine, Count / 2>(vectors + Count / 2);
    return Combine::apply(every_other<0>(low, high, count_to<kLanes<V>>()),
                          every_other<1>(low, high, count_to<kLanes<V>>()));
  }
}

/// Whether a loop that takes `AtOnce` iterations of `Unit` elements has run past its end.
template <int AtOnce, int Unit>
LF_INLINE bool is_past(Index i, Index extent) {
  const bool ends_evenly = (extent + Unit - 1) / Unit % AtOnce == 0;
  return !(__builtin_constant_p(extent) && ends_evenly) && i >= extent;
}

/// Adds vectors to memory. While they go to one place, their sum stays in a register.
template <class V>
class Run {
 public:
  [[gnu::always_inline]] ~Run() { close(); }

  [[gnu::always_inline]] void add(Element<V>* to, V value) {
    if (to != place_) {
      close();
      place_ = to;
      sum_ = load<V>(to);
    }
    sum_ += value;
  }

 private:
  [[gnu::always_inline]] void close() {
    if (place_ != nullptr) {
      store(place_, sum_);
    }
  }

  Element<V>* place_ = nullptr;
  V sum_{};
};

/// The running values of a loop that takes several iterations at once.
template <class V, int Count>
struct Several {
  V vectors[Count];
};

template <int Count, class V>
LF_INLINE Several<V, Count> several(V start) {
  Several<V, Count> all;
#pragma GCC unroll 8
  for (V& vector : all.vectors) {
    vector = start;
  }
  return all;
}

template <class Combine, class V, int Count>
LF_INLINE V combined(const Several<V, Count>& all) {
  V result = all.vectors[0];
#pragma GCC unroll 8
  for (int i = 1; i < Count; ++i) {
    result = Combine::apply(result, all.vectors[i]);
  }
  return result;
}

/// The iterations of a loop that one member of a team takes.
struct Portion {
  Index first;
  Index last;
};

LF_INLINE Portion portion_of(Index extent, Index multiple, Member member) {
  const Index units = (extent + multiple - 1) / multiple;
  return {units * member.number / member.count * multiple,
          min(extent, units * (member.number + 1) / member.count * multiple)};
}

/// One boolean of each step and row, and the value that it must have for a task to be needed.
struct Flag {
  int array;
  Index offset;
  bool holds;
};

/// How many of a frame's first rows take in all that have the flags at step `t`. It is rounded up,
/// so that flags which vary at random do not keep a product from taking many steps at once.
template <int Count>
static Index rows_needed(const Flag (&flags)[Count], const Frame& frame, Index t) {
  constexpr Index kMultiple = 4;
  for (Index row = frame.rows - 1; row >= 0; --row) {
    bool is_needed = true;
    for (const Flag& flag : flags) {
      is_needed &= (frame.arrays[flag.array].at<Bool>(t, row)[flag.offset] != 0) == flag.holds;
    }
    if (is_needed) {
      return min(frame.rows, row / kMultiple * kMultiple + kMultiple);
    }
  }
  return 0;
}

template <int Count>
static void run_where(const Flag (&flags)[Count], void (*task)(const Frame&, Steps),
                      const Frame& frame, Steps steps) {
  Frame part = frame;
  for (Steps run{steps.first, steps.first}; run.first < steps.last; run.first = run.last) {
    part.rows = rows_needed(flags, frame, run.last++);
    while (run.last < steps.last && rows_needed(flags, frame, run.last) == part.rows) {
      ++run.last;
    }
    if (part.rows > 0) {
      task(part, run);
    }
  }
}

/// The layout of a vector whose lanes are all one element.
struct One {};

/// The vectors of a nest whose widest element has `Width` bytes. They all have `count` lanes, of
/// which the first `n` are in use. Booleans are bytes in memory and masks in registers.
template <int Width>
struct Lanes {
  static constexpr int count = kVectorBytes / Width;

  template <class T>
  using Of = Vector<T, count>;

  template <class M>
  LF_INLINE auto mask(M comparison) {
    if constexpr (Width == 4) {
      return __builtin_convertvector(comparison, Of<int>);
    } else {
      return __builtin_convertvector(comparison, Bits<Of<double>>);
    }
  }

  template <class T>
  LF_INLINE auto splat(T x) {
    if constexpr (sizeof(T) == 1) {
      using Mask = decltype(mask(Of<int>{}));
      return lf::splat<Mask>(x != 0 ? -1 : 0);
    } else {
      return lf::splat<Of<T>>(x);
    }
  }

  /// How many lanes the vector from element `i` on has. With a fixed extent, it is one of two
  /// constants, for each of which the compiler can write its own loads and stores.
  LF_INLINE Index in_use(Index i, Index extent) {
    return i + count <= extent ? count : extent & (count - 1);
  }

  LF_INLINE Of<Index> iota(Index first) {
    return lane_numbers<Of<Index>>(count_to<count>()) + first;
  }

  template <class T, class V>
  LF_INLINE Of<T> cast(V x) {
    return __builtin_convertvector(x, Of<T>);
  }

  template <class T>
  LF_INLINE auto load(const T* from) {
    return to_register(lf::load<Of<T>>(from));
  }

  template <class T>
  LF_INLINE auto load(const T* from, Index n) {
    return to_register(lf::load<Of<T>>(from, n));
  }

  template <class T>
  LF_INLINE auto load(const T* from, One /*layout*/) {
    return splat(*from);
  }

  template <class T>
  LF_INLINE auto load(const T* from, Index stride, Index n) {
    if (stride == 1) {
      return load(from, n);
    }
    return stride == 0 ? splat(*from) : to_register(load_strided<Of<T>>(from, stride, n));
  }

  template <class Combine, class T, class V>
  LF_INLINE void store(T* to, V value) {
    lf::store(to, to_memory<T>(combined_with<Combine>(value, to)));
  }

  template <class Combine, class T, class V>
  LF_INLINE void store(T* to, Index n, V value) {
    lf::store(to, to_memory<T>(combined_with<Combine>(value, to, n)), n);
  }

  template <class Combine, class T, class V>
  LF_INLINE void store(T* to, One layout, V value) {
    const auto element = combined_with<Combine>(value, to, layout)[0];
    *to = sizeof(T) == 1 ? element != 0 : element;
  }

  template <class Combine, class T, class V>
  LF_INLINE void store(T* to, Index stride, Index n, V value) {
    if (stride == 1) {
      store<Combine>(to, n, value);
    } else {
      store_strided(to, stride, to_memory<T>(combined_with<Combine>(value, to, stride, n)), n);
    }
  }

  /// Combines the lanes in use into a running vector.
  template <class Combine, class V>
  LF_INLINE V accumulate(V running, Index n, V value) {
    const V combined = Combine::apply(running, value);
    return n == count && __builtin_constant_p(n) ? combined
                                                 : select(first_lanes<V>(n), combined, running);
  }

  template <class V>
  LF_INLINE V add_product(V running, Index n, V a, V b) {
    return accumulate<Assign>(running, n, fma(a, b, running));
  }

  /// Combines all lanes of a running vector, and puts the result `Into` one element.
  template <class Combine, class Into, class T>
  LF_INLINE void reduce(T* to, Of<T> running) {
    *to = Into::apply(lf::splat<Of<T>>(*to), fold<Combine>(running))[0];
  }

  /// As `reduce`, in iteration `i` of a loop whose targets are `stride` apart. Running vectors wait
  /// in `unfolded` until it is full or the loop ends.
  template <class Combine, class Into, class T>
  LF_INLINE void reduce_together(T* to, Index stride, Index i, Index extent,
                                 Of<T> (&unfolded)[count], Of<T> running) {
    const Index lane = i & (count - 1);
    unfolded[lane] = running;
    if (lane == count - 1) {
      store<Into>(to - lane * stride, stride, count, fold_each<Combine, count>(unfolded));
    } else if (extent % count != 0 && i == extent - 1) {
      for (Index unused = lane + 1; unused < count; ++unused) {
        unfolded[unused] = running;
      }
      store<Into>(to - lane * stride, stride, lane + 1, fold_each<Combine, count>(unfolded));
    }
  }

  template <class T>
  LF_INLINE void fill(T* to, Index elements, T x) {
    for (Index i = 0; i < elements; i += count) {
      lf::store(to + i, lf::splat<Of<T>>(x), min(count, elements - i));
    }
  }

  /// Lane i is from[i * stride + offsets[i]].
  template <class T>
  LF_INLINE auto gather(const T* from, Index stride, Index n, Of<Index> offsets) {
    const auto is_used = first_lanes<Of<Index>>(n);
    offsets = is_used ? offsets + iota(0) * stride : lf::splat<Of<Index>>(offsets[0]);
    return to_register(elements_at(from, offsets, count_to<count>()));
  }

  /// Lane by lane, because offsets may repeat.
  template <class Combine, class T, class V>
  LF_INLINE void scatter(T* to, Index stride, Index n, Of<Index> offsets, V value) {
    const Of<T> elements = to_memory<T>(value);
    // In a sorted list of edges, neighbours mostly have one target.
    if constexpr (__is_same(Combine, Add) && sizeof(T) > 1) {
      if (stride == 0 && n == count && !any(offsets != offsets[0])) {
        reduce<Add, Add>(to + offsets[0], elements);
        return;
      }
    }
#pragma GCC unroll 8
    for (int lane = 0; lane < count && lane < n; ++lane) {
      T& element = to[lane * stride + offsets[lane]];
      if constexpr (__is_same(Combine, Max)) {
        element = maximum(lf::splat<Of<T>>(element), elements)[lane];
      } else {
        element = Combine::apply(element, elements[lane]);
      }
    }
  }

  /// Reports an index outside `extent`, and replaces it with a harmless one.
  LF_INLINE Of<Index> check_index(Of<Index> index, Index extent, Index n, const Frame& frame) {
    const auto outside = (index < 0) | (index >= extent);
    if (any(outside & first_lanes<Of<Index>>(n))) {
      *frame.fault = Fault::IndexOutOfRange;
    }
    return outside ? Of<Index>{} : index;
  }

  LF_INLINE Of<Index> check_divisor(Of<Index> divisor, Index n, const Frame& frame) {
    if (any((divisor == 0) & first_lanes<Of<Index>>(n))) {
      *frame.fault = Fault::DivisionByZero;
    }
    return divisor == 0 ? divisor + 1 : divisor;
  }

 private:
  template <class Combine, class V, class... Where>
  LF_INLINE V combined_with(V value, Where... where) {
    if constexpr (__is_same(Combine, Assign)) {
      return value;
    } else {
      return Combine::apply(load(where...), value);
    }
  }

  template <class T, int... I>
  LF_INLINE Of<T> elements_at(const T* from, Of<Index> offsets, Sequence<I...> /*lanes*/) {
    return Of<T>{from[offsets[I]]...};
  }

  template <class V>
  LF_INLINE auto to_register(V stored) {
    if constexpr (sizeof(Element<V>) == 1) {
      return mask(mask(stored) != 0);
    } else {
      return stored;
    }
  }

  template <class T, class V>
  LF_INLINE Of<T> to_memory(V value) {
    if constexpr (sizeof(T) == 1) {
      return cast<T>(value & 1);
    } else {
      return value;
    }
  }
};

}  // namespace lf
