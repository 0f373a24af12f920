#pragma once

#include "kernels/vector.h"

// Vector maths to a few ulp. Most polynomials are Taylor series over a reduced range, long enough
// for the element type.
namespace lf {

template <class V>
constexpr bool kIsSingle = sizeof(Element<V>) == 4;

template <class V>
constexpr int kMantissaBits = kIsSingle<V> ? 23 : 52;

template <class V>
constexpr int kExponentBias = kIsSingle<V> ? 127 : 1023;

/// A constant that depends on the precision.
template <class V>
LF_INLINE V pick(double in_single, double in_double) {
  return splat<V>(static_cast<Element<V>>(kIsSingle<V> ? in_single : in_double));
}

template <class V>
LF_INLINE V number(double x) {
  return pick<V>(x, x);
}

template <class V>
LF_INLINE Bits<V> to_bits(V x) {
  return __builtin_bit_cast(Bits<V>, x);
}

template <class V>
LF_INLINE V from_bits(Bits<V> bits) {
  return __builtin_bit_cast(V, bits);
}

template <class V>
LF_INLINE V abs(V x) {
  if constexpr (kIsFloat<V>) {
    return from_bits<V>(to_bits(x) & ~to_bits(number<V>(-0.0)));
  } else {
    return x < 0 ? -x : x;
  }
}

/// `magnitude`, which must not be negative, with the sign of `sign`.
template <class V>
LF_INLINE V with_sign(V magnitude, V sign) {
  return from_bits<V>(to_bits(magnitude) | (to_bits(sign) & to_bits(number<V>(-0.0))));
}

/// The larger of the two, or `x` if either is NaN: one instruction on x86.
template <class V>
LF_INLINE V at_least(V bound, V x) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (kIsSingle<V>) {
    asm("vmaxps %2, %1, %0" : "=v"(x) : "v"(bound), "v"(x));
    return x;
  }
#endif
  return bound > x ? bound : x;
}

template <class V>
LF_INLINE V at_most(V bound, V x) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (kIsSingle<V>) {
    asm("vminps %2, %1, %0" : "=v"(x) : "v"(bound), "v"(x));
    return x;
  }
#endif
  return bound < x ? bound : x;
}

template <class V>
LF_INLINE V maximum(V a, V b) {
  return a != a ? a : at_least(a, b);  // NOLINT(misc-redundant-expression): finds NaN
}

template <class V>
LF_INLINE V minimum(V a, V b) {
  return a != a ? a : at_most(a, b);  // NOLINT(misc-redundant-expression): finds NaN
}

template <class V>
LF_INLINE V divide(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return a / b;
  } else {
    return b == -1 ? -a : a / (b == -1 ? splat<V>(1) : b);  // the lowest integer over -1 traps
  }
}

/// Halves go to the even neighbour.
template <class V>
LF_INLINE V round(V x) {
  const V whole = pick<V>(0x1p23, 0x1p52);  // from here on there are no fractions
  const V size = abs(x);
  return size < whole ? with_sign((size + whole) - whole, x) : x;
}

template <class V>
LF_INLINE V floor(V x) {
  const V nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class V>
LF_INLINE V power_of_two(V x) {
  return from_bits<V>(to_bits(x) & to_bits(number<V>(__builtin_inf())));
}

template <class V>
LF_INLINE V sqrt(V x) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (kIsSingle<V>) {
    asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  } else {
    asm("vsqrtpd %1, %0" : "=v"(x) : "v"(x));
  }
#else
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    x[lane] = static_cast<Element<V>>(__builtin_sqrt(x[lane]));
  }
#endif
  return x;
}

/// Applies a function of the C library, for what is too rare to deserve a vector version.
template <class V, class Function>
[[gnu::noinline]] static V each_lane(Function function, V a, V b = V{}) {
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    a[lane] = static_cast<Element<V>>(function(a[lane], b[lane]));
  }
  return a;
}

template <class M>
LF_INLINE bool any(M mask) {
#if defined(__AVX512F__)
  if constexpr (sizeof(M) == 64) {
    return __builtin_ia32_cvtd2mask512(__builtin_bit_cast(Vector<int, 16>, mask)) != 0;
  }
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(M) == 32) {
    return __builtin_ia32_movmskps256(__builtin_bit_cast(Vector<float, 8>, mask)) != 0;
  }
#endif
  const auto words = __builtin_bit_cast(Vector<long long, sizeof(M) / 8>, mask);
  long long found = 0;
  for (unsigned i = 0; i < sizeof(M) / 8; ++i) {
    found |= words[i];
  }
  return found != 0;
}

/// The sum of Coefficient(i) x^(i - First) for i from First to Last.
template <double (*Coefficient)(int), int First, int Last, class V>
LF_INLINE V series(V x) {
  constexpr double coefficient = Coefficient(First);
  if constexpr (First == Last) {
    return number<V>(coefficient);
  } else {
    return fma(series<Coefficient, First + 1, Last>(x), x, number<V>(coefficient));
  }
}

/// The same, two terms at a time, so that half as many operations wait for each other.
template <double (*Coefficient)(int), int First, int Last, class V>
LF_INLINE V paired_series(V x, V square) {
  if constexpr (Last - First < 2) {
    return series<Coefficient, First, Last>(x);
  } else {
    return fma(paired_series<Coefficient, First + 2, Last>(x, square), square,
               series<Coefficient, First, First + 1>(x));
  }
}

constexpr double exp_term(int n) { return n == 0 ? 1 : exp_term(n - 1) / n; }
constexpr double twice_exp_term(int n) { return 2 * exp_term(n); }
constexpr double sin_term(int n) { return (n % 2 == 0 ? 1 : -1) * exp_term(2 * n + 1); }
constexpr double cos_term(int n) { return (n % 2 == 0 ? 1 : -1) * exp_term(2 * n); }
constexpr double log_term(int n) { return 2.0 / (2 * n + 1); }

template <class V>
constexpr int kExpDegree = kIsSingle<V> ? 7 : 13;

/// ln 2 in two parts; the first is short enough that its multiples are exact.
template <class V>
LF_INLINE V ln2_high() {
  return pick<V>(0x1.62e4p-1, 0x1.62e42feep-1);
}

template <class V>
LF_INLINE V ln2_low() {
  return pick<V>(0x1.7f7d1cp-20, 0x1.a39ef35793c76p-33);
}

template <class V>
struct PowerOfTwo {
  V minus_n;
  V scale;
};

/// The n for which n ln 2 is nearest to x, and 2^(n + Shift).
template <int Shift, class V>
LF_INLINE PowerOfTwo<V> nearest_power(V x) {
  // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
  const V magic = pick<V>(0x1.8p23 + 127 + Shift, 0x1.8p52 + 1023 + Shift);
  const V shifted = fma(x, number<V>(0x1.71547652b82fep0), magic);
  return {magic - shifted, from_bits<V>(to_bits(shifted) << kMantissaBits<V>)};
}

/// Writes x as n ln 2 + rest, and returns 2^(n + Shift).
template <int Shift, class V>
LF_INLINE V split_exponent(V x, V& rest) {
  const auto [minus_n, scale] = nearest_power<Shift>(x);
  rest = fma(minus_n, ln2_low<V>(), fma(minus_n, ln2_high<V>(), x));
  return scale;
}

/// For x of at most ln 2 / 2.
template <class V>
LF_INLINE V small_expm1(V x) {
  const V square = x * x;
  return fma(paired_series<exp_term, 2, kExpDegree<V>>(x, square), square, x);
}

/// Gives zero where the result would be close to the denormal numbers.
template <class V>
LF_INLINE V normal_exp(V x) {
  // Half the scale still fits when the result overflows, and is zero at the lower bound.
  V rest;
  const V bounded = at_most(pick<V>(89, 710), at_least(pick<V>(-87.5, -708.5), x));
  const V half_scale = split_exponent<-1>(bounded, rest);
  return series<twice_exp_term, 0, kExpDegree<V>>(rest) * half_scale;
}

template <class V>
LF_INLINE V exp(V x) {
  const V normal = normal_exp(x);
  const auto is_tiny = abs(x - pick<V>(-95, -726)) < pick<V>(9, 20);
  if (!any(is_tiny)) {
    return normal;
  }
  constexpr double kExpOfMinus64 = 0x1.969d47321e4ccp-93;
  return is_tiny ? normal_exp(x + 64) * number<V>(kExpOfMinus64) : normal;
}

/// For arguments whose exponential is a normal number.
template <class V>
LF_INLINE V moderate_expm1(V x) {
  V rest;
  const V scale = split_exponent<0>(x, rest);
  return fma(small_expm1(rest), scale, scale - 1);
}

template <class V>
LF_INLINE V expm1(V x) {
  const V limit = number<V>(40);
  const V moderate = moderate_expm1(at_most(limit, at_least(-limit, x)));
  return x > limit ? normal_exp(x) : (x == 0 ? x : moderate);
}

template <class V>
LF_INLINE V tanh(V x) {
  const V size = at_most(number<V>(40), abs(x + x));
  const auto [minus_n, scale] = nearest_power<0>(size);
  // One part of ln 2 will do, since the result feels its error less the larger n is.
  const V small = small_expm1(fma(minus_n, number<V>(0x1.62e42fefa39efp-1), size));
  return with_sign(fma(small, scale, scale - 1) / fma(small, scale, scale + 1), x);
}

template <class V>
LF_INLINE V sigmoid(V x) {
  return 1 / (1 + normal_exp(-x));
}

template <class V>
LF_INLINE V log(V x) {
  // x = 2^n m with m near one, and log m = 2 atanh(s) with s = (m - 1) / (m + 1).
  const auto is_denormal = x < pick<V>(0x1p-126, 0x1p-1022);
  const Bits<V> bits = to_bits(is_denormal ? x * number<V>(0x1p64) : x);
  const Bits<V> n = (bits - to_bits(number<V>(0x1.6a09e667f3bcdp-1))) >> kMantissaBits<V>;
  const V f = from_bits<V>(bits - (n << kMantissaBits<V>)) - 1;
  const V s = f / (f + 2);
  const V tail = s * s * series<log_term, 1, (kIsSingle<V> ? 4 : 10)>(s * s);
  const V power = __builtin_convertvector(is_denormal ? n - 64 : n, V);
  const V result = fma(power, ln2_high<V>(), fma(power, ln2_low<V>(), fma(s, tail - f, f)));
  const V infinity = number<V>(__builtin_inf());
  const V special = x == 0 ? -infinity : (x < 0 ? number<V>(__builtin_nan("")) : x);
  return x > 0 ? (x < infinity ? result : x) : special;
}

/// The logarithm times `scale`. Close to a whole number, where `floor` shows the last bit, it is
/// the C library's.
template <class V, class Function>
LF_INLINE V scaled_log(V x, double scale, Function exact) {
  const V result = log(x) * number<V>(scale);
  const auto is_close = abs(result - round(result)) < abs(result) * pick<V>(0x1p-21, 0x1p-50);
  return any(is_close) ? (is_close ? each_lane(exact, x) : result) : result;
}

template <class V>
LF_INLINE V log2(V x) {
  return scaled_log(x, 0x1.71547652b82fep0, [](double a, double) { return __builtin_log2(a); });
}

template <class V>
LF_INLINE V log10(V x) {
  return scaled_log(x, 0x1.bcb7b1526e50ep-2, [](double a, double) { return __builtin_log10(a); });
}

template <class V>
LF_INLINE V log1p(V x) {
  // The ratio corrects for what rounding 1 + x lost.
  const V sum = 1 + x;
  const V corrected = log(sum) * (x / (sum - 1));
  return sum == 1 ? x : (x == number<V>(__builtin_inf()) ? x : corrected);
}

/// x + minus_n π/2. Without a fused multiply-add, the parts of π/2 must be so short that their
/// multiples are exact, which limits n.
template <class V>
LF_INLINE V add_quarter_turns(V x, V minus_n) {
  if constexpr (kFmaRoundsOnce) {
    x = fma(minus_n, pick<V>(0x1.921fb6p0, 0x1.921fb54442d18p0), x);
    x = fma(minus_n, pick<V>(-0x1.777a5cp-25, 0x1.1a62633145c07p-54), x);
    return fma(minus_n, pick<V>(-0x1.ee59dap-50, -0x1.f1976b7ed8fbcp-110), x);
  } else {
    x = fma(minus_n, pick<V>(0x1.922p0, 0x1.921fb544p0), x);
    x = fma(minus_n, pick<V>(-0x1.2afp-18, 0x1.0b4611a6p-34), x);
    return fma(minus_n, pick<V>(0x1.0b4612p-34, 0x1.3198a2e037073p-69), x);
  }
}

/// sin(x + Quarters π/2).
template <int Quarters, class V>
LF_INLINE V shifted_sin(V x) {
  if (any(abs(x) > (kFmaRoundsOnce ? pick<V>(0x1p20, 0x1p40) : pick<V>(1e3, 1e6)))) {
    return each_lane(
        [](double a, double) { return Quarters == 0 ? __builtin_sin(a) : __builtin_cos(a); }, x);
  }
  const V magic = pick<V>(0x1.8p23, 0x1.8p52);
  const V shifted = fma(x, number<V>(0x1.45f306dc9c883p-1), magic);
  const V rest = add_quarter_turns(x, magic - shifted);
  const V square = rest * rest;
  const V sine = fma(rest * square, series<sin_term, 1, (kIsSingle<V> ? 4 : 8)>(square), rest);
  const V cosine = series<cos_term, 0, (kIsSingle<V> ? 5 : 8)>(square);
  const Bits<V> quadrant = to_bits(shifted) + Quarters;
  const V value = (quadrant & 1) != 0 ? cosine : sine;
  return (quadrant & 2) != 0 ? -value : value;
}

template <class V>
LF_INLINE V sin(V x) {
  return x == 0 ? x : shifted_sin<0>(x);
}

template <class V>
LF_INLINE V cos(V x) {
  return shifted_sin<1>(x);
}

constexpr double erf_term(int n) {
  return (n % 2 == 0 ? 1 : -1) * 0x1.20dd750429b6dp0 * exp_term(n) / (2 * n + 1);
}

/// A weighted least-squares fit of log erfc(1 + x) from 0 to 3.
constexpr double log_erfc_term(int n) {
  constexpr double kTerms[] = {-0x1.d97fcp+0, -0x1.51c9aap+1,  -0x1.afad34p-1, -0x1.53f972p-5,
                               0x1.441c3ep-7, -0x1.dec0bap-10, 0x1.8540b8p-13};
  return kTerms[n];
}

template <class V>
LF_INLINE V erf(V x) {
  if constexpr (kIsSingle<V>) {
    const V size = at_most(number<V>(4), abs(x));
    const V near = size * series<erf_term, 0, 10>(size * size);
    const V far = 1 - normal_exp(series<log_erfc_term, 0, 6>(size - 1));
    return with_sign(size < 1 ? near : abs(far), x);
  } else {
    return each_lane([](double a, double) { return __builtin_erf(a); }, x);
  }
}

template <class V>
LF_INLINE V erfc(V x) {
  return each_lane([](double a, double) { return __builtin_erfc(a); }, x);
}

/// A number with about twice the digits of a V.
template <class V>
struct Extended {
  V high, low;
};

/// For positive normal numbers. As in `log`, but each rounding error is kept.
template <class V>
LF_INLINE Extended<V> extended_log(V x) {
  const Bits<V> n = (to_bits(x) - to_bits(number<V>(0x1.6a09e667f3bcdp-1))) >> kMantissaBits<V>;
  const V f = from_bits<V>(to_bits(x) - (n << kMantissaBits<V>)) - 1;
  const V inverse = 1 / (f + 2);
  const V s = f * inverse;
  const V twice_s = s + s;
  const V error_of_s = fma(-s, f, f - twice_s) * inverse;
  const V square = s * s;
  const V tail = fma(s * square, series<log_term, 1, (kIsSingle<V> ? 5 : 11)>(square),
                     error_of_s * fma(square, number<V>(2), number<V>(2)));
  const V power = __builtin_convertvector(n, V);
  const V whole = power * ln2_high<V>();
  const V high = whole + twice_s;
  return {high, fma(power, ln2_low<V>(), tail) + ((whole - high) + twice_s)};
}

template <class V>
LF_INLINE V pow(V base, V exponent) {
  const auto exact = [](Element<V> a, Element<V> b) {
    return kIsSingle<V> ? __builtin_powf(a, b) : __builtin_pow(a, b);
  };
  if constexpr (!kFmaRoundsOnce) {
    return each_lane(exact, base, exponent);
  }
  const auto [high, low] = extended_log(base);
  const V large = exponent * high;
  const V small = fma(exponent, low, fma(exponent, high, -large));
  const auto [minus_n, scale] = nearest_power<0>(large + small);
  const V rest = fma(minus_n, ln2_high<V>(), large) + fma(minus_n, ln2_low<V>(), small);
  const V power = series<exp_term, 0, kExpDegree<V>>(rest) * scale;

  // The logarithm's error grows with the exponent.
  const auto is_ordinary = (base >= pick<V>(0x1p-126, 0x1p-1022)) & (abs(exponent) < 64) &
                           (base < pick<V>(0x1p127, 0x1p1023)) &
                           (abs(large + small) < pick<V>(86, 700));
  // Idle lanes hold zeros, and so do empty stores and silent neurons.
  const auto is_zero = (to_bits(base) == 0) & (exponent > 0);
  const V result = exponent == 0 ? number<V>(1) : (is_zero ? V{} : power);
  const auto is_done = is_ordinary | is_zero | (exponent == 0);
  return any(~is_done) ? (is_done ? result : each_lane(exact, base, exponent)) : result;
}

constexpr double atan_term(int n) { return (n % 2 == 0 ? 1.0 : -1.0) / (2 * n + 1); }

template <class V>
LF_INLINE V atan2(V y, V x) {
  const auto is_steep = abs(y) > abs(x);
  const V small = is_steep ? abs(x) : abs(y);
  const V large = is_steep ? abs(y) : abs(x);
  if (any(invert(small + large < pick<V>(0x1p127, 0x1p1023)))) {
    return each_lane([](double a, double b) { return __builtin_atan2(a, b); }, y, x);
  }
  // The angle is measured from the nearest multiple of π/4, where the series is short.
  const auto is_diagonal = small > large * number<V>(0x1.a827999fcef32p-2);
  const V ratio = (is_diagonal ? small - large : small) / (is_diagonal ? small + large : large);
  const V slope = large == 0 ? V{} : ratio;
  const V square = slope * slope;
  V rest = fma(slope * square, series<atan_term, 1, (kIsSingle<V> ? 8 : 20)>(square), slope);
  V eighths = is_diagonal ? number<V>(1) : V{};  // of a turn
  const auto is_left = to_bits(x) < 0;
  eighths = is_steep ? 2 - eighths : eighths;
  eighths = is_left ? 4 - eighths : eighths;
  rest = (is_steep ^ is_left) != 0 ? -rest : rest;
  rest = fma(eighths, pick<V>(-0x1.777a5cp-26, 0x1.1a62633145c07p-55), rest);
  return with_sign(fma(eighths, pick<V>(0x1.921fb6p-1, 0x1.921fb54442d18p-1), rest), y);
}

template <class V>
LF_INLINE V fmod(V x, V y) {
  if constexpr (kIsFloat<V>) {
    // The remainder is exact, and the quotient is at most one too large.
    const V times = floor(abs(x) / abs(y));
    const auto is_extreme =
        (times > pick<V>(0x1p22, 0x1p51)) | (abs(y) == number<V>(__builtin_inf()));
    if (!kFmaRoundsOnce || any(is_extreme)) {
      return each_lane([](double a, double b) { return __builtin_fmod(a, b); }, x, y);
    }
    const V rest = fma(-times, abs(y), abs(x));
    return with_sign(abs(rest < 0 ? rest + abs(y) : rest), x);
  } else {
    return x - divide(x, y) * y;
  }
}

}  // namespace lf
