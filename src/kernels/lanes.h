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
    return to_register(lf::splat<Of<T>>(x));
  }

  LF_INLINE Of<Index> iota(Index first) {
    return lane_numbers<Of<Index>>(count_to<count>()) + first;
  }

  template <class T, class V>
  LF_INLINE Of<T> cast(V x) {
    return __builtin_convertvector(x, Of<T>);
  }

  template <class T>
  LF_INLINE auto load(const T* from, Index stride, Index n) {
    if (stride == 1) {
      return to_register(n == count && __builtin_constant_p(n) ? lf::load<Of<T>>(from)
                                                               : lf::load<Of<T>>(from, n));
    }
    return stride == 0 ? splat(*from) : to_register(load_strided<Of<T>>(from, stride, n));
  }

  template <class Combine, class T, class V>
  LF_INLINE void store(T* to, Index stride, Index n, V value) {
    if constexpr (!__is_same(Combine, Assign)) {
      value = Combine::apply(load(to, stride, n), value);
    }
    if (stride == 1) {
      lf::store(to, to_memory<T>(value), n);
    } else {
      store_strided(to, stride, to_memory<T>(value), n);
    }
  }

  /// Combines the lanes in use into a running vector.
  template <class Combine, class V>
  LF_INLINE V accumulate(V running, Index n, V value) {
    const V combined = Combine::apply(running, value);
    return n == count && __builtin_constant_p(n) ? combined
                                                 : select(first_lanes<V>(n), combined, running);
  }

  /// Combines all lanes of a running vector into one element.
  template <class Combine, class T>
  LF_INLINE void reduce(T* to, Of<T> running) {
    *to = Combine::apply(lf::splat<Of<T>>(*to), fold<Combine>(running))[0];
  }

  /// As `reduce`, in iteration `i` of a loop whose targets are `stride` apart. Running vectors wait
  /// in `unfolded` until it is full or the loop ends.
  template <class Combine, class T>
  LF_INLINE void reduce_together(T* to, Index stride, Index i, Index extent,
                                 Of<T> (&unfolded)[count], Of<T> running) {
    const Index lane = i & (count - 1);
    unfolded[lane] = running;
    if (lane == count - 1) {
      store<Combine>(to - lane * stride, stride, count, fold_each<Combine, count>(unfolded));
    } else if (extent % count != 0 && i == extent - 1) {
      for (Index unused = lane + 1; unused < count; ++unused) {
        unfolded[unused] = running;
      }
      store<Combine>(to - lane * stride, stride, lane + 1, fold_each<Combine, count>(unfolded));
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
    Of<T> value{};
    for (int lane = 0; lane < n; ++lane) {
      value[lane] = from[lane * stride + offsets[lane]];
    }
    return to_register(value);
  }

  /// Lane by lane, because offsets may repeat.
  template <class Combine, class T, class V>
  LF_INLINE void scatter(T* to, Index stride, Index n, Of<Index> offsets, V value) {
    const Of<T> elements = to_memory<T>(value);
    for (int lane = 0; lane < n; ++lane) {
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
