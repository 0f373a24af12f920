#pragma once

#include <span>

#include "ir/type.h"

namespace loopfuse::ode {

/// Consecutive steps of one state, with a polynomial each. All arrays are contiguous.
///
/// Reading it at a time takes the first step that reaches the time, so never one without width.
/// How many times fall in a step depends on data, which is why this is no Loop.
struct DenseOutput {
  DType dtype = DType::Float32;
  int64_t steps = 0;
  int64_t lanes = 1;
  int64_t terms = 0;
  int64_t elements = 0;
  int64_t columns = 2;
  const double* spans = nullptr;       // (steps, lanes, columns), beginning with start and end
  const void* coefficients = nullptr;  // (steps, lanes, terms, elements)
  bool single_time = false;            // whether to place a time in its step as float32 would
};

/// Fills those entries of `values`, (times, total_lanes, elements), that the steps cover. Lane i
/// goes to `destinations[i]`; lanes beyond that list are skipped. `times` ascend.
void sample(const DenseOutput& dense, std::span<const double> times,
            std::span<const int64_t> destinations, int64_t total_lanes, void* values);

/// Arrays to add to, shaped like what they are the gradients of.
struct DenseGradients {
  void* coefficients = nullptr;
  double* spans = nullptr;  // null, like `times`, if neither is wanted
  double* times = nullptr;
};

/// The backward of `sample`, with every lane in its own place.
void sample_backward(const DenseOutput& dense, std::span<const double> times,
                     const void* value_gradients, const DenseGradients& gradients);

}  // namespace loopfuse::ode
