#pragma once

#include "kernels/abi.h"

// Vectors of the widest kind that the target has. Everything here is inlined, so that copies built
// for different instruction sets never meet in the linker.
#define LF_INLINE [[gnu::always_inline]] static inline

namespace lf {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  // NOLINTBEGIN(modernize-use-using): GCC drops these attributes from an alias
  typedef T Type __attribute__((vector_size(sizeof(T) * N)));
  typedef T Unaligned __attribute__((vector_size(sizeof(T) * N), aligned(sizeof(T)), may_alias));
  // NOLINTEND(modernize-use-using)
};

template <class T, int N>
using Vector = typename VectorOf<T, N>::Type;

template <class T>
T plain(T);

template <class V>
using Element = decltype(plain(V{}[0]));

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Element<V>);

/// The integer vector with the lanes of V, which is also what comparing two Vs gives.
template <class V>
using Bits = decltype(V{} < V{});

template <class V>
constexpr bool kIsFloat = Element<V>(0.5) != 0;

template <int... I>
struct Sequence {};

template <int N, int... I>
constexpr auto count_to() {
  if constexpr (N == 0) {
    return Sequence<I...>{};
  } else {
    return count_to<N - 1, N - 1, I...>();
  }
}

LF_INLINE Index min(Index a, Index b) { return a < b ? a : b; }

template <class V>
LF_INLINE V splat(Element<V> x) {
  return x - V{};  // subtraction, unlike addition, keeps the sign of zero
}

template <class V, int... I>
LF_INLINE V lane_numbers(Sequence<I...> /*lanes*/) {
  return V{I...};
}

template <class V>
LF_INLINE Bits<V> first_lanes(Index count) {
  using B = Bits<V>;
  return lane_numbers<B>(count_to<kLanes<V>>()) < static_cast<Element<B>>(count);
}

template <class M, class V>
LF_INLINE V select(M mask, V yes, V no) {
  return __builtin_convertvector(mask, Bits<V>) != 0 ? yes : no;
}

template <class M>
LF_INLINE M invert(M mask) {
  return mask == 0;
}

#if defined(__FMA__)
constexpr bool kFmaRoundsOnce = true;
#else
constexpr bool kFmaRoundsOnce = false;
#endif

/// a * b + c. Kernels are built without contraction, so that a value recomputed in backward has
/// the same bits as in forward; only this function fuses.
template <class V>
LF_INLINE V fma(V a, V b, V c) {
#if defined(__FMA__) && !defined(__clang__)
  if constexpr (sizeof(Element<V>) == 4) {
    asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  } else {
    asm("vfmadd213pd %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  }
  return a;
#elif defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#else
  return a * b + c;
#endif
}

template <class V>
LF_INLINE V load(const Element<V>* from) {
  return *reinterpret_cast<const typename VectorOf<Element<V>, kLanes<V>>::Unaligned*>(from);
}

template <class V>
LF_INLINE void store(Element<V>* to, V value) {
  *reinterpret_cast<typename VectorOf<Element<V>, kLanes<V>>::Unaligned*>(to) = value;
}

template <class V, int... I>
LF_INLINE V load_lanes(const Element<V>* from, Index stride, Index count,
                       Sequence<I...> /*lanes*/) {
  return V{(I < count ? from[I * stride] : Element<V>{})...};
}

template <class V>
LF_INLINE V load_strided(const Element<V>* from, Index stride, Index count) {
  return load_lanes<V>(from, stride, count, count_to<kLanes<V>>());
}

template <class V>
LF_INLINE void store_strided(Element<V>* to, Index stride, V value, Index count) {
  for (int lane = 0; lane < count; ++lane) {
    to[lane * stride] = value[lane];
  }
}

template <int First, class V, int... I>
LF_INLINE auto lanes_from(V x, Sequence<I...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (First + I)...);
}

template <class H, int... I>
LF_INLINE auto join_halves(H low, H high, Sequence<I...> /*lanes*/) {
  return __builtin_shufflevector(low, high, I...);
}

/// Writes fewer lanes than a vector has, as halves, quarters and so on. A masked store is many
/// times slower on AMD's processors, and on all of them a later load has to wait for it.
template <class V>
LF_INLINE void store_in_pieces(Element<V>* to, V value, Index count) {
  constexpr int kHalf = kLanes<V> / 2;
  if constexpr (kHalf == 1) {
    if (count > 0) {
      *to = value[0];
    }
  } else {
    auto rest = lanes_from<0>(value, count_to<kHalf>());
    if (count >= kHalf) {
      store(to, rest);
      rest = lanes_from<kHalf>(value, count_to<kHalf>());
      to += kHalf;
    }
    store_in_pieces(to, rest, count & (kHalf - 1));
  }
}

/// Reads the same pieces, so that each can come straight from its store.
template <class V>
LF_INLINE V load_in_pieces(const Element<V>* from, Index count) {
  constexpr int kHalf = kLanes<V> / 2;
  if constexpr (sizeof(V) <= 16) {
    return load_strided<V>(from, 1, count);
  } else {
    using Half = Vector<Element<V>, kHalf>;
    const bool is_long = count >= kHalf;
    const Half rest = load_in_pieces<Half>(from + (is_long ? kHalf : 0), count & (kHalf - 1));
    return is_long ? join_halves(load<Half>(from), rest, count_to<kLanes<V>>())
                   : join_halves(rest, Half{}, count_to<kLanes<V>>());
  }
}

/// Reads `count` lanes and no memory beyond them. The other lanes are zero.
template <class V>
LF_INLINE V load(const Element<V>* from, Index count) {
  if constexpr (sizeof(V) == kVectorBytes && sizeof(Element<V>) >= 4) {
    using Words [[maybe_unused]] = Vector<float, kVectorBytes / 4>;
    [[maybe_unused]] const Index words = count * (sizeof(Element<V>) / 4);
#if defined(__AVX512F__)
    const auto* source = reinterpret_cast<const float*>(from);
    return __builtin_bit_cast(V,
                              __builtin_ia32_loadups512_mask(source, Words{}, (1U << words) - 1));
#elif defined(__AVX2__)
    if (!__builtin_constant_p(count)) {
      const auto* source = reinterpret_cast<const Words*>(from);
      return __builtin_bit_cast(V, __builtin_ia32_maskloadps256(source, first_lanes<Words>(words)));
    }
#endif
  }
  return count == kLanes<V> ? load<V>(from) : load_in_pieces<V>(from, count);
}

template <class V>
LF_INLINE void store(Element<V>* to, V value, Index count) {
  if (count == kLanes<V>) {
    store(to, value);
    return;
  }
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == kVectorBytes && sizeof(Element<V>) >= 4) {
    const auto bits = __builtin_bit_cast(Vector<float, kVectorBytes / 4>, value);
    const Index words = count * (sizeof(Element<V>) / 4);
    __builtin_ia32_storeups512_mask(reinterpret_cast<float*>(to), bits, (1U << words) - 1);
    return;
  }
#endif
  store_in_pieces(to, value, count);
}

}  // namespace lf
