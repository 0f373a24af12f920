#include "runtime/program.h"

#include <cmath>

#include "runtime/run.h"

namespace loopfuse {
namespace {

int64_t segment_steps(int64_t steps) { return static_cast<int64_t>(std::ceil(std::sqrt(steps))); }

Ports ports_of(const Kernel& kernel, const std::vector<Buffer>& inputs,
               const std::vector<Buffer>& outputs, int64_t steps) {
  const Loop& loop = kernel.schedule().loop;
  Ports ports{layouts_of(inputs, loop.inputs, loop.graph),
              layouts_of(outputs, loop.outputs, loop.graph)};
  for (const Layout& output : ports.outputs) {
    if (output.step >= output.row) {
      prefer_huge_pages(output.data, output.step * steps);
    }
  }
  return ports;
}

/// Whether recomputing is quicker than a tape: the step does little work on a state that is much
/// larger than its inputs and outputs, so it would wait for memory.
bool prefers_recomputing(const Prepared& prepared, const Footprint& footprint) {
  constexpr int64_t kOperationsPerByte = 20;
  constexpr int64_t kCachedBytesPerStep = 32 << 10;
  const Loop& loop = prepared.loop;
  int64_t taped = 0;
  for (const Id id : prepared.tape) {
    taped += loop.graph[id].bytes();
  }
  int64_t streamed = 0;
  for (const auto* ports : {&loop.inputs, &loop.outputs}) {
    for (const Port& port : *ports) {
      streamed += port.level == Level::Step ? loop.graph[port.node].bytes() : 0;
    }
  }
  return !footprint.has_products && taped >= 4 * streamed &&
         taped * prepared.rows > kCachedBytesPerStep &&
         footprint.operations <= kOperationsPerByte * taped;
}

}  // namespace

Program::Program(const Loop& lowered, const PortSet& wanted, bool low_memory, int64_t given_rows)
    : prepared_(prepare(lowered, wanted, given_rows)),
      forward_(forward_loop(prepared_)),
      low_memory_(!prepared_.tape.empty() &&
                  (low_memory || prefers_recomputing(prepared_, forward_.footprint()))) {
  const NodeSet active = influenced_by(prepared_.loop, wanted);
  for (const Port& port : prepared_.loop.outputs) {
    differentiable_.push_back(active[port.node]);
  }
}

const Program::Gradient& Program::gradient(const Given& given) const {
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<Gradient>& entry = gradients_[given];
  if (!entry) {
    Backward backward = backward_loop(prepared_, given);
    // NOLINTNEXTLINE(modernize-make-unique): a Kernel cannot be moved
    entry.reset(new Gradient{Kernel(std::move(backward.loop)), std::move(backward.differentiated),
                             std::move(backward.flagged)});
  }
  return *entry;
}

PortSet Program::needed_by_backward() const {
  const Kernel& fullest = gradient(differentiable_).kernel;
  PortSet needed;
  for (int input = 0; input < count_of(prepared_.loop.inputs); ++input) {
    needed.push_back(fullest.reads(input) || (low_memory_ && forward_.reads(input)));
  }
  return needed;
}

int64_t Program::lay_out_tape(char* data, int64_t steps, int64_t rows,
                              std::span<Layout> layouts) const {
  int64_t bytes = 0;
  for (size_t i = 0; i < prepared_.tape.size(); ++i) {
    const int64_t row = prepared_.loop.graph[prepared_.tape[i]].bytes();
    if (!layouts.empty()) {
      layouts.last(prepared_.tape.size())[i] = {
          .data = data + bytes, .step = row * rows, .row = row};
    }
    bytes += round_up(steps * rows * row, kCacheLine) + kCacheLine;
  }
  return bytes;
}

int64_t Program::segment(int64_t steps) const { return low_memory_ ? segment_steps(steps) : steps; }

char* Program::checkpoint(char* tape, int64_t segment, int64_t row) const {
  return tape + (segment * prepared_.rows + row) * carry_bytes(forward_);
}

int64_t Program::tape_bytes(int64_t steps) const {
  if (low_memory_) {
    return ceil_div(steps, segment_steps(steps)) * prepared_.rows * carry_bytes(forward_);
  }
  return lay_out_tape(nullptr, steps, prepared_.rows, {});
}

void Program::forward(const std::vector<Buffer>& inputs, const std::vector<Buffer>& outputs,
                      char* tape, int64_t steps, const Host& host) const {
  Ports ports = ports_of(forward_, inputs, outputs, steps);
  if (!low_memory_) {
    prefer_huge_pages(tape, lay_out_tape(tape, steps, prepared_.rows, ports.outputs));
  }
  const Partition parts = partition(forward_.footprint(), steps, prepared_.rows, host.threads);
  const int64_t segment = this->segment(steps);
  Watch watch(host);
  Run run(forward_, std::move(ports), parts, /*backward=*/false, host, watch);
  host.for_each(parts.workers, [&](int64_t index) {
    Worker& worker = run.worker(index);
    parts.for_each_block(index, [&](int64_t first_row, int64_t rows) {
      worker.begin(first_row, rows);
      for (int64_t first = 0; first < steps; first += segment) {
        if (low_memory_) {
          worker.save_carries(checkpoint(tape, first / segment, first_row));
        }
        worker.advance(first, std::min(first + segment, steps));
      }
      worker.end();
    });
  });
  run.finish();
}

Program::Sources Program::backward_sources(const std::vector<Buffer>& inputs,
                                           const std::vector<Buffer>& output_gradients) const {
  std::vector<Buffer> buffers = inputs;
  PortSet outputs;
  PortSet partial;
  for (const Buffer& buffer : output_gradients) {
    const bool is_gradient = outputs.size() < differentiable_.size();
    (is_gradient ? outputs : partial).push_back(buffer.data != nullptr);
    if (is_gradient || buffer.data != nullptr) {
      buffers.push_back(buffer);
    }
  }
  return {std::move(buffers), {std::move(outputs), std::move(partial)}};
}

void Program::backward(const std::vector<Buffer>& inputs,
                       const std::vector<Buffer>& output_gradients,
                       const std::vector<Buffer>& input_gradients, char* tape, int64_t steps,
                       const Host& host) const {
  const auto [sources, given] = backward_sources(inputs, output_gradients);
  const Kernel& kernel = gradient(given).kernel;
  Ports ports = ports_of(kernel, sources, input_gradients, steps);
  const Partition parts = partition(kernel.footprint(), steps, prepared_.rows, host.threads);
  Watch watch(host);

  // With little memory, each worker refills a tape of its own for one segment at a time.
  const int64_t segment = this->segment(steps);
  const int64_t segment_bytes =
      low_memory_ ? lay_out_tape(nullptr, segment, parts.block_rows, {}) : 0;
  const Scratch segment_tapes(segment_bytes * parts.workers);
  std::optional<Run> replay;
  if (low_memory_) {
    Ports forward_ports = ports_of(forward_, inputs, {}, steps);
    lay_out_tape(segment_tapes.data(), segment, parts.block_rows, forward_ports.outputs);
    lay_out_tape(segment_tapes.data(), segment, parts.block_rows, ports.inputs);
    replay.emplace(forward_, std::move(forward_ports), parts, /*backward=*/false, host, watch);
  } else {
    lay_out_tape(tape, steps, prepared_.rows, ports.inputs);
  }
  const auto aim_at_segment = [&](std::vector<Layout>& layouts, int64_t index, int64_t first,
                                  int64_t row) {
    lay_out_tape(segment_tapes.data() + index * segment_bytes, segment, parts.block_rows, layouts);
    for (Layout& layout : std::span(layouts).last(prepared_.tape.size())) {
      layout.first_step = first;
      layout.first_row = row;
    }
  };

  Run run(kernel, std::move(ports), parts, /*backward=*/true, host, watch);
  host.for_each(parts.workers, [&](int64_t index) {
    Worker& worker = run.worker(index);
    parts.for_each_block(index, [&](int64_t first_row, int64_t rows) {
      worker.begin(first_row, rows);
      if (replay) {
        replay->worker(index).begin(first_row, rows);
      }
      for (int64_t first = (steps - 1) / segment * segment; first >= 0; first -= segment) {
        const int64_t last = std::min(first + segment, steps);
        if (replay) {
          Worker& recorder = replay->worker(index);
          aim_at_segment(recorder.ports().outputs, index, first, first_row);
          aim_at_segment(worker.ports().inputs, index, first, first_row);
          recorder.load_carries(checkpoint(tape, first / segment, first_row));
          recorder.advance(first, last);
        }
        worker.advance(first, last);
      }
      worker.end();
    });
  });
  run.finish();
}

}  // namespace loopfuse
