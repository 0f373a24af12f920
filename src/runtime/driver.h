#pragma once

#include "runtime/program.h"

// Takes a program through a sequence on any back end: by blocks of rows, and within a block by the
// segments between checkpoints. The front end owns every tensor, in any strides; those of level
// Step have a leading time axis. These throw BuildError, KernelFault or Interrupted.
namespace loopfuse {

void run_forward(const Program& program, const Buffers& inputs, const Buffers& outputs, char* tape,
                 int64_t steps, const Resources& resources);

/// `output_gradients` has a null buffer for each output without one. A second buffer per output
/// may follow: null, or a bool for each step that says whether that step has a gradient.
/// `input_gradients` follows the `differentiated` list of the matching gradient, and may go on with
/// its `flagged` list.
void run_backward(const Program& program, const Buffers& inputs, const Buffers& output_gradients,
                  const Buffers& input_gradients, char* tape, int64_t steps,
                  const Resources& resources);

}  // namespace loopfuse
