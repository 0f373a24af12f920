#include "cuda/device_program.h"

#include "cuda/execution.h"

namespace loopfuse::cuda {
namespace {

Ports ports_for(const Kernel& kernel, const std::vector<Buffer>& inputs,
                const std::vector<Buffer>& outputs) {
  const Loop& loop = kernel.schedule().loop;
  return {layouts_of(inputs, loop.inputs, loop.graph),
          layouts_of(outputs, loop.outputs, loop.graph)};
}

}  // namespace

const Module& DeviceProgram::module(const Kernel& kernel) const {
  const std::scoped_lock lock(mutex_);
  return modules_.try_emplace(&kernel, kernel.schedule().loop, device_).first->second;
}

void DeviceProgram::forward(const std::vector<Buffer>& inputs, const std::vector<Buffer>& outputs,
                            char* tape, int64_t steps, const Queue& queue) const {
  const int64_t rows = program_.prepared().rows;
  const int64_t segment = program_.segment(steps);
  Ports ports = ports_for(program_.kernel(), inputs, outputs);
  if (!program_.low_memory()) {
    program_.lay_out_tape(tape, steps, rows, ports.outputs);
  }
  const Device::Scope scope(device_);
  Execution run(module(program_.kernel()), std::move(ports), segment, rows, /*backward=*/false,
                queue);
  for (int64_t first = 0; first < steps; first += segment) {
    if (program_.low_memory()) {
      run.save_carries(program_.checkpoint(tape, first / segment, 0));
    }
    run.advance(first, std::min(first + segment, steps));
  }
  run.finish();
}

void DeviceProgram::backward(const std::vector<Buffer>& inputs,
                             const std::vector<Buffer>& output_gradients,
                             const std::vector<Buffer>& input_gradients, char* tape, int64_t steps,
                             const Queue& queue) const {
  const auto [sources, given] = program_.backward_sources(inputs, output_gradients);
  const Kernel& kernel = program_.gradient(given).kernel;
  const int64_t rows = program_.prepared().rows;
  const int64_t segment = program_.segment(steps);
  const Device::Scope scope(device_);

  // With little memory, forward runs again to fill a tape for one segment at a time.
  char* values = tape;
  std::optional<Execution> replay;
  if (program_.low_memory()) {
    values = queue.allocate(program_.lay_out_tape(nullptr, segment, rows, {}));
    Ports ports = ports_for(program_.kernel(), inputs, {});
    program_.lay_out_tape(values, segment, rows, ports.outputs);
    replay.emplace(module(program_.kernel()), std::move(ports), segment, rows, /*backward=*/false,
                   queue);
  }
  Ports ports = ports_for(kernel, sources, input_gradients);
  program_.lay_out_tape(values, segment, rows, ports.inputs);
  Execution run(module(kernel), std::move(ports), segment, rows, /*backward=*/true, queue);

  const auto start_tape_at = [&](std::vector<Layout>& layouts, int64_t first) {
    for (Layout& layout : std::span(layouts).last(program_.prepared().tape.size())) {
      layout.first_step = first;
    }
  };
  for (int64_t first = (steps - 1) / segment * segment; first >= 0; first -= segment) {
    const int64_t last = std::min(first + segment, steps);
    if (replay) {
      start_tape_at(replay->ports().outputs, first);
      start_tape_at(run.ports().inputs, first);
      replay->load_carries(program_.checkpoint(tape, first / segment, 0));
      replay->advance(first, last);
    }
    run.advance(first, last);
  }
  run.finish();
}

}  // namespace loopfuse::cuda
