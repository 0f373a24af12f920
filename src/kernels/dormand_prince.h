#pragma once

namespace lf {

/// The 5(4) pair of Dormand and Prince (1980), for neurons and for the method `dopri5`.
struct DormandPrince {
  static constexpr int kStages = 7;
  static constexpr double kNodes[kStages] = {0, 0.2, 0.3, 0.8, 8.0 / 9, 1, 1};
  /// The last row also gives the solution.
  static constexpr double kRows[kStages][kStages] = {
      {},
      {0.2},
      {3.0 / 40, 9.0 / 40},
      {44.0 / 45, -56.0 / 15, 32.0 / 9},
      {19372.0 / 6561, -25360.0 / 2187, 64448.0 / 6561, -212.0 / 729},
      {9017.0 / 3168, -355.0 / 33, 46732.0 / 5247, 49.0 / 176, -5103.0 / 18656},
      {35.0 / 384, 0, 500.0 / 1113, 125.0 / 192, -2187.0 / 6784, 11.0 / 84}};
  static constexpr double kError[kStages] = {
      71.0 / 57600, 0, -71.0 / 16695, 71.0 / 1920, -17253.0 / 339200, 22.0 / 525, -1.0 / 40};
  static constexpr double kDense[kStages] = {
      -12715105075.0 / 11282082432,  0,
      87487479700.0 / 32700410799,   -10690763975.0 / 1880347072,
      701980252875.0 / 199316789632, -1453857185.0 / 822651844,
      69997945.0 / 29380423};
};

}  // namespace lf
