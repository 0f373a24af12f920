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

/// a * b + c. Kernels are built without contraction, so that a value recomputed in backward has
/// the same bits as in forward; this is the one place that fuses.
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

template <class V>
LF_INLINE V load_strided(const Element<V>* from, Index stride, Index count) {
  V value{};
  for (int lane = 0; lane < count; ++lane) {
    value[lane] = from[lane * stride];
  }
  return value;
}

template <class V>
LF_INLINE void store_strided(Element<V>* to, Index stride, V value, Index count) {
  for (int lane = 0; lane < count; ++lane) {
    to[lane * stride] = value[lane];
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
    const auto* source = reinterpret_cast<const Words*>(from);
    return __builtin_bit_cast(V, __builtin_ia32_maskloadps256(source, first_lanes<Words>(words)));
#endif
  }
  return count == kLanes<V> ? load<V>(from) : load_strided<V>(from, 1, count);
}

template <class V>
LF_INLINE void store(Element<V>* to, V value, Index count) {
  if (count == kLanes<V>) {
    store(to, value);
    return;
  }
  if constexpr (sizeof(V) == kVectorBytes && sizeof(Element<V>) >= 4) {
    using Words [[maybe_unused]] = Vector<float, kVectorBytes / 4>;
    [[maybe_unused]] const Index words = count * (sizeof(Element<V>) / 4);
    [[maybe_unused]] const auto bits = __builtin_bit_cast(Words, value);
#if defined(__AVX512F__)
    __builtin_ia32_storeups512_mask(reinterpret_cast<float*>(to), bits, (1U << words) - 1);
    return;
#elif defined(__AVX2__)
    __builtin_ia32_maskstoreps256(reinterpret_cast<Words*>(to), first_lanes<Words>(words), bits);
    return;
#endif
  }
  store_strided(to, 1, value, count);
}

}  // namespace lf
