#include "ode/dense.h"

#include <algorithm>

namespace loopfuse::ode {
namespace {

/// Where one time falls in one lane.
struct Place {
  int64_t time;     // its position among the times
  int64_t segment;  // step * lanes + lane
  double width;
  double fraction;  // zero only at the very first knot
};

template <class Visit>
void for_each_place(const DenseOutput& dense, std::span<const double> times, int64_t lane,
                    Visit visit) {
  const double first = dense.spans[lane * dense.columns];
  auto time = std::ranges::lower_bound(times, first);
  if (time != times.end() && *time == first) {
    visit(Place{time++ - times.begin(), lane, 0, 0});
  }
  for (int64_t step = 0; step < dense.steps; ++step) {
    const int64_t segment = step * dense.lanes + lane;
    const double start = dense.spans[segment * dense.columns];
    const double end = dense.spans[segment * dense.columns + 1];
    for (; time != times.end() && *time <= end; ++time) {
      const double fraction =
          dense.single_time ? static_cast<float>(*time - start) / static_cast<float>(end - start)
                            : (*time - start) / (end - start);
      visit(Place{time - times.begin(), segment, end - start, fraction});
    }
  }
}

template <class T>
void add_scaled(T* __restrict to, const T* __restrict from, T scale, int64_t count) {
  constexpr int64_t kGroup = 8;  // a fixed count lets -O2 use vectors
  int64_t first = 0;
  for (; first + kGroup <= count; first += kGroup) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kGroup; ++i) {
      to[first + i] += scale * from[first + i];
    }
  }
  for (; first < count; ++first) {
    to[first] += scale * from[first];
  }
}

template <class T>
void sample_as(const DenseOutput& dense, std::span<const double> times,
               std::span<const int64_t> destinations, int64_t total_lanes, T* values) {
  const int64_t count = dense.elements;
  for (int64_t lane = 0; lane < count_of(destinations); ++lane) {
    for_each_place(dense, times, lane, [&](const Place& place) {
      const T* terms =
          static_cast<const T*>(dense.coefficients) + place.segment * dense.terms * count;
      T* value = values + (place.time * total_lanes + destinations[lane]) * count;
      std::copy_n(terms, count, value);
      double power = place.fraction;
      for (int64_t term = 1; term < dense.terms && power != 0; ++term) {
        add_scaled(value, terms + term * count, static_cast<T>(power), count);
        power *= place.fraction;
      }
    });
  }
}

/// The derivative of the polynomial by the fraction, projected on `given`.
template <class T>
double slope_along(const DenseOutput& dense, const Place& place, const T* given) {
  const int64_t count = dense.elements;
  const T* terms = static_cast<const T*>(dense.coefficients) + place.segment * dense.terms * count;
  double slope = 0;
  for (int64_t term = dense.terms - 1; term > 0; --term) {
    const double product = std::inner_product(given, given + count, terms + term * count, 0.0);
    slope = slope * place.fraction + static_cast<double>(term) * product;
  }
  return slope;
}

template <class T>
void backward_as(const DenseOutput& dense, std::span<const double> times, const T* value_gradients,
                 const DenseGradients& gradients) {
  const int64_t count = dense.elements;
  for (int64_t lane = 0; lane < dense.lanes; ++lane) {
    for_each_place(dense, times, lane, [&](const Place& place) {
      const T* given = value_gradients + (place.time * dense.lanes + lane) * count;
      T* terms = static_cast<T*>(gradients.coefficients) + place.segment * dense.terms * count;
      double power = 1;
      for (int64_t term = 0; term < dense.terms && power != 0; ++term) {
        add_scaled(terms + term * count, given, static_cast<T>(power), count);
        power *= place.fraction;
      }
      // A line has a corner at its knot; torchdiffeq takes the value there to be the step's own.
      const bool is_corner = dense.terms == 2 && place.fraction == 1;
      if (gradients.times != nullptr && place.width != 0 && !is_corner) {
        const double rate = slope_along(dense, place, given) / place.width;
        gradients.times[place.time] += rate;
        gradients.spans[place.segment * dense.columns] += rate * (place.fraction - 1);
        gradients.spans[place.segment * dense.columns + 1] -= rate * place.fraction;
      }
    });
  }
}

}  // namespace

void sample(const DenseOutput& dense, std::span<const double> times,
            std::span<const int64_t> destinations, int64_t total_lanes, void* values) {
  if (dense.dtype == DType::Float32) {
    sample_as(dense, times, destinations, total_lanes, static_cast<float*>(values));
  } else {
    sample_as(dense, times, destinations, total_lanes, static_cast<double*>(values));
  }
}

void sample_backward(const DenseOutput& dense, std::span<const double> times,
                     const void* value_gradients, const DenseGradients& gradients) {
  if (dense.dtype == DType::Float32) {
    backward_as(dense, times, static_cast<const float*>(value_gradients), gradients);
  } else {
    backward_as(dense, times, static_cast<const double*>(value_gradients), gradients);
  }
}

}  // namespace loopfuse::ode
