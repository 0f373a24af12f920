#pragma once

namespace emulator {

struct Launch {
  void (*kernel)(const void* parameter);
  const void* parameter;
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes;
  bool is_cooperative;  // otherwise one block ends before the next begins
};

/// Runs a kernel with a fiber for each thread. Blocks and threads take turns in a random order, and
/// a thread runs until it must wait, so a missing barrier gives wrong results. False if threads
/// wait for each other for ever, or write beyond their shared memory.
bool run(const Launch& launch);

}  // namespace emulator
