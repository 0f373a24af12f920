// Prints the float32 operations per second that the given number of threads can reach.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Enough independent sums to hide the latency, and few enough to stay in registers.
#if defined(__aarch64__)
constexpr int kSums = 24;
#else
constexpr int kSums = 12;
#endif
constexpr int kIterations = 10'000'000;
constexpr int kAttempts = 100;  // seconds in all, to outlast a busy neighbour

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

void multiply_and_add() {
  volatile float opaque = 0.5F;  // keeps the compiler from merging or dropping the sums
  const Vector factor = Vector{} + opaque;
  Vector sums[kSums];
  for (Vector& sum : sums) {
    sum = Vector{} + opaque;
  }
  for (int i = 0; i < kIterations; ++i) {
#pragma GCC unroll 24
    for (Vector& sum : sums) {
      sum = sum * factor + factor;
    }
  }
  for (const Vector& sum : sums) {
    opaque = sum[0];
  }
}

double operations_per_second(int threads) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> workers(threads);
  std::ranges::generate(workers, [] { return std::thread(multiply_and_add); });
  std::ranges::for_each(workers, &std::thread::join);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return 2.0 * kLanes * kSums * kIterations * threads / elapsed.count();
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::stoi(argv[1]) : 1;
  double best = 0;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    best = std::max(best, operations_per_second(threads));
  }
  std::printf("%g\n", best);
}
