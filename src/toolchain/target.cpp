#include "toolchain/target.h"

#include <unistd.h>

#include <cstdlib>

namespace loopfuse {
namespace {

#if defined(__x86_64__)

Target detect() {
  const char* variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string limit = variable != nullptr ? variable : "";
  const bool avx2 =
      limit != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && limit != "avx2" && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw");
  if (avx512) {
    return {"avx512",
            64,
            {"-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma"},
            lf::avx512_products};
  }
  if (avx2) {
    // GCC's generic tuning splits unaligned vectors, which only the oldest processors need.
    return {"avx2", 32, {"-mavx2", "-mfma", "-mtune=haswell"}, lf::avx2_products};
  }
  return {"sse2", 16, {}, lf::baseline_products};
}

constexpr unsigned long long kFlushBits = 0x8040;
unsigned long long read_control() { return __builtin_ia32_stmxcsr(); }
void write_control(unsigned long long bits) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(bits)); }

#elif defined(__aarch64__)

Target detect() { return {"neon", 16, {}, lf::baseline_products}; }

constexpr unsigned long long kFlushBits = 1ULL << 24;
unsigned long long read_control() {
  unsigned long long bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void write_control(unsigned long long bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }

#else
#error "loopfuse runs on x86-64 and AArch64"
#endif

}  // namespace

const Target& host_target() {
  static const Target target = detect();
  return target;
}

const Caches& host_caches() {
  static const Caches caches = [] {
    Caches found{.level1_bytes = 32 << 10, .level2_bytes = 1 << 20};  // common on servers
#ifdef _SC_LEVEL2_CACHE_SIZE
    const Caches told{sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
    found = told.level1_bytes > 0 && told.level2_bytes > 0 ? told : found;
#endif
    return found;
  }();
  return caches;
}

FlushDenormals::FlushDenormals(bool flushes) : saved_(read_control()) {
  write_control(flushes ? saved_ | kFlushBits : saved_ & ~kFlushBits);
}

FlushDenormals::~FlushDenormals() { write_control(saved_); }

bool FlushDenormals::is_on() { return (read_control() & kFlushBits) != 0; }

}  // namespace loopfuse
