#include "toolchain/sha256.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace loopfuse {
namespace {

using State = std::array<uint32_t, 8>;

/// The standard's constants are the first fractional bits of roots of the first primes.
template <size_t Count>
std::array<uint32_t, Count> root_fractions(double degree) {
  std::array<uint32_t, Count> fractions{};
  size_t found = 0;
  for (int number = 2; found < Count; ++number) {
    bool is_prime = true;
    for (int divisor = 2; divisor * divisor <= number; ++divisor) {
      is_prime = is_prime && number % divisor != 0;
    }
    if (is_prime) {
      const double root = std::pow(number, 1 / degree);
      fractions[found++] = static_cast<uint32_t>((root - std::floor(root)) * 0x1p32);
    }
  }
  return fractions;
}

void compress(State& state, std::string_view block) {
  using std::rotr;
  static const auto kRounds = root_fractions<64>(3);
  std::array<uint32_t, 64> words{};
  for (size_t i = 0; i < block.size(); ++i) {
    words[i / 4] = words[i / 4] << 8 | static_cast<unsigned char>(block[i]);
  }
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t early = words[i - 15];
    const uint32_t late = words[i - 2];
    words[i] = words[i - 16] + (rotr(early, 7) ^ rotr(early, 18) ^ (early >> 3)) + words[i - 7] +
               (rotr(late, 17) ^ rotr(late, 19) ^ (late >> 10));
  }
  State mixed = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = mixed;
    const uint32_t first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[i] + words[i];
    const uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    mixed = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) {
    state[i] += mixed[i];
  }
}

}  // namespace

std::string sha256(std::string_view message) {
  constexpr size_t kBlock = 64;
  std::string padded(message);
  padded += '\x80';
  padded.append((2 * kBlock - 8 - padded.size() % kBlock) % kBlock, '\0');
  for (int shift = 56; shift >= 0; shift -= 8) {
    padded += static_cast<char>(uint64_t{message.size()} * 8 >> shift);
  }
  State state = root_fractions<8>(2);
  for (size_t at = 0; at < padded.size(); at += kBlock) {
    compress(state, std::string_view(padded).substr(at, kBlock));
  }
  std::string digest;
  for (const uint32_t word : state) {
    for (int shift = 28; shift >= 0; shift -= 4) {
      digest += "0123456789abcdef"[word >> shift & 15];
    }
  }
  return digest;
}

}  // namespace loopfuse
