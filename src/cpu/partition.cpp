#include "cpu/partition.h"

#include <algorithm>

#include "toolchain/target.h"

namespace loopfuse::cpu {
namespace {

constexpr int64_t kOperationsPerThread = 1 << 19;  // below this, waking a thread costs more
constexpr int64_t kOperationsPerChunk = 1 << 30;   // so that Ctrl-C is noticed within a second
// These are estimates. Check a change with `make bench`.
constexpr int64_t kRowsToHideMemory = 8;  // per pass over weights that do not fit in cache
constexpr int64_t kRowsWithWeights = 48;  // in a block, beyond which weights are reused no better
constexpr int64_t kStackedRows = 192;     // of a product over many steps, to run at full speed
constexpr int64_t kTasksPerStep = 4;      // in a typical cell
constexpr int64_t kLongestChunk = 256;    // by then, binding a chunk's ports costs next to nothing

}  // namespace

Partition divide_run(const Footprint& footprint, int64_t steps, int64_t rows, int64_t threads) {
  // A quarter of each cache is left to what the footprint does not count.
  const int64_t level1_bytes = host_caches().level1_bytes * 3 / 4;
  const int64_t level2_bytes = host_caches().level2_bytes * 3 / 4;
  const double work = static_cast<double>(footprint.operations) * static_cast<double>(steps * rows);
  threads = static_cast<int64_t>(
      std::clamp(work / kOperationsPerThread, 1.0, static_cast<double>(threads)));
  const bool streams_weights = footprint.step_weight_bytes > level2_bytes;
  Partition result{.rows = rows, .workers = std::min(rows, threads)};
  // A team wakes up for each task, which pays if rows would leave most threads idle.
  const bool occupies_team =
      footprint.operations * rows >= kTasksPerStep * kOperationsPerMember * threads;
  if (rows == 1 || (2 * rows <= threads && occupies_team) ||
      (streams_weights && rows < threads * kRowsToHideMemory)) {
    result.workers = 1;
    result.team = threads;
  }

  // A batch that shrinks is sorted by length, so neighbouring rows would give one worker the most.
  result.row_gap = footprint.skips_products ? result.workers : 1;

  // Weights want many rows per pass. Without them, a block should stay in the nearest cache.
  const int64_t bytes = std::max<int64_t>(footprint.row_bytes + footprint.chunk_bytes, 1);
  const int64_t most_rows = footprint.step_weight_bytes > 0
                                ? kRowsWithWeights
                                : std::clamp<int64_t>(level1_bytes / bytes, 1, kRowsWithWeights);
  const int64_t share = ceil_div(rows, result.workers);
  result.block_rows = ceil_div(share, ceil_div(share, most_rows));

  // Most of the cache is left to weights. Few ports are copied, so they count for a quarter.
  const int64_t step_bytes = footprint.chunk_bytes + footprint.port_bytes / 4 + 1;
  int64_t chunk =
      std::min(level2_bytes / 4 / step_bytes, kOperationsPerChunk / (footprint.operations + 1)) /
      result.block_rows;
  if (footprint.stacked_rows > 0) {
    chunk = std::max(chunk, ceil_div(kStackedRows, footprint.stacked_rows * result.block_rows));
  }
  result.chunk_steps = std::clamp<int64_t>(chunk, 1, std::min(steps, kLongestChunk));
  return result;
}

}  // namespace loopfuse::cpu
