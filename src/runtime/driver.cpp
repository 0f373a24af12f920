#include "runtime/driver.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace loopfuse {
namespace {

/// Lets the front end stop a long run.
class StopSignal {
 public:
  explicit StopSignal(const Threads& threads) : threads_(threads) {}

  /// Any thread may ask; the one that started the run consults the front end.
  bool operator()() {
    constexpr std::chrono::milliseconds kInterval(100);  // still prompt for Ctrl-C
    if (threads_.interrupted && !is_stopped_ && std::this_thread::get_id() == owner_) {
      if (const auto now = std::chrono::steady_clock::now(); now - asked_ > kInterval) {
        asked_ = now;
        is_stopped_ = threads_.interrupted();
      }
    }
    return is_stopped_;
  }

  void throw_if_stopped() const {
    if (is_stopped_) {
      throw Interrupted();
    }
  }

 private:
  const Threads& threads_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point asked_ = std::chrono::steady_clock::now();
  std::atomic<bool> is_stopped_ = false;
};

void reverse_time(std::vector<Layout>& layouts, int64_t steps) {
  for (Layout& layout : layouts) {
    layout.data = layout.at(steps - 1, 0);
    layout.step = -layout.step;
  }
}

Ports ports_of(const Program& program, const Kernel& kernel, const Buffers& inputs,
               const Buffers& outputs, int64_t steps, const Resizer& resize) {
  const Loop& loop = kernel.schedule().loop;
  Ports ports{layouts_of(inputs, loop.inputs, loop.graph, resize),
              layouts_of(outputs, loop.outputs, loop.graph, resize)};
  for (const Layout& output : ports.outputs) {
    if (output.step >= output.row) {
      program.backend().will_fill(output.data, output.step * steps);
    }
  }
  if (program.prepared().loop.runs_backwards) {
    reverse_time(ports.inputs, steps);
    reverse_time(ports.outputs, steps);
  }
  return ports;
}

/// Taped values are the last outputs of a forward kernel, and the last inputs of a backward one.
void attach_tape(std::vector<Layout>& ports, const std::vector<Layout>& tape) {
  std::ranges::copy_backward(tape, ports.end());
}

Partition partition_of(const Program& program, const Kernel& kernel, int64_t steps,
                       const Resources& resources, const Resizer& resize) {
  const Footprint footprint =
      resize.changes_nothing() ? kernel.footprint() : footprint_of(kernel.schedule(), resize);
  const int64_t groups = program.groups(resize);
  Partition partition = program.backend().partition(footprint, steps, groups, resources);
  partition.lanes = program.prepared().lanes;
  partition.last_lanes = resize(program.prepared().rows) - (groups - 1) * partition.lanes;
  partition.chunk_steps = std::min(partition.chunk_steps, program.segment(steps));
  if (partition.lanes > 1 || program.has_checkpoints()) {
    partition.row_gap = 1;  // a short last group and a refilled tape need a block in one piece
  }
  return partition;
}

/// Calls `body(worker, first_row, rows)` for each block of rows, on that worker's thread.
template <class Body>
void for_each_block(const Partition& partition, const Threads& threads, Body body) {
  threads.for_each(partition.workers, [&](int64_t worker) {
    if (const int64_t gap = partition.row_gap; gap > 1) {
      for (int64_t first = worker; first < partition.rows; first += gap * partition.block_rows) {
        body(worker, first, std::min(partition.block_rows, ceil_div(partition.rows - first, gap)));
      }
      return;
    }
    const int64_t begin = partition.rows * worker / partition.workers;
    const int64_t end = partition.rows * (worker + 1) / partition.workers;
    const bool ends_short = end == partition.rows && partition.last_lanes < partition.lanes;
    const int64_t whole = ends_short ? end - 1 : end;
    for (int64_t first = begin; first < whole; first += partition.block_rows) {
      body(worker, first, std::min(partition.block_rows, whole - first));
    }
    if (ends_short) {
      body(worker, whole, 1);
    }
  });
}

/// The inputs of a backward kernel, but for the tape, and which kernel that is.
std::pair<Buffers, Given> backward_inputs(const Program& program, Buffers inputs,
                                          const Buffers& output_gradients) {
  PortSet outputs;
  PortSet partial;
  for (const Buffer& buffer : output_gradients) {
    const bool is_gradient = outputs.size() < program.differentiable().size();
    (is_gradient ? outputs : partial).push_back(buffer.data != nullptr);
    if (is_gradient || buffer.data != nullptr) {
      inputs.push_back(buffer);
    }
  }
  return {std::move(inputs), Given(std::move(outputs), std::move(partial))};
}

}  // namespace

void run_forward(const Program& program, const Buffers& inputs, const Buffers& outputs, char* tape,
                 int64_t steps, const Resources& resources) {
  const Kernel& kernel = program.kernel();
  const Resizer resize = sizes_of_run(program.prepared().loop, inputs, steps);
  const TapeFormat format = program.tape(steps, resize);
  const std::vector<Layout> kept = format.at(tape);
  Ports ports = ports_of(program, kernel, inputs, outputs, steps, resize);
  if (!program.has_checkpoints()) {
    attach_tape(ports.outputs, kept);
    program.backend().will_fill(tape, format.bytes());
  }
  const Partition partition = partition_of(program, kernel, steps, resources, resize);
  const auto execution = kernel.start({std::move(ports), partition, false, resources, resize});

  const int64_t segment = program.segment(steps);
  StopSignal stop(resources.threads);
  for_each_block(partition, resources.threads, [&](int64_t index, int64_t first_row, int64_t rows) {
    Worker& worker = execution->worker(index);
    worker.begin(first_row, rows);
    for (int64_t first = 0; first < steps; first += segment) {
      if (program.has_checkpoints()) {
        worker.save_carries(kept, first / segment);
      }
      worker.advance(first, std::min(first + segment, steps), std::ref(stop));
    }
    worker.end();
  });
  stop.throw_if_stopped();
  execution->finish();
}

void run_backward(const Program& program, const Buffers& inputs, const Buffers& output_gradients,
                  const Buffers& input_gradients, char* tape, int64_t steps,
                  const Resources& resources) {
  const auto [sources, given] = backward_inputs(program, inputs, output_gradients);
  const Kernel& kernel = *program.gradient(given).kernel;
  const Resizer resize = sizes_of_run(program.prepared().loop, inputs, steps);
  const std::vector<Layout> kept = program.tape(steps, resize).at(tape);
  const Partition partition = partition_of(program, kernel, steps, resources, resize);
  const int64_t segment = program.segment(steps);

  // From checkpoints, each worker runs forward again to fill a tape for one segment at a time.
  const TapeFormat refill = program.taped_values(segment, partition.block_rows, resize);
  std::shared_ptr<char> refills;
  std::unique_ptr<Execution> replay;
  if (program.has_checkpoints()) {
    refills = program.backend().allocate(refill.bytes() * partition.workers, resources);
    Ports ports = ports_of(program, program.kernel(), inputs, {}, steps, resize);
    attach_tape(ports.outputs, refill.at(refills.get()));
    replay = program.kernel().start({std::move(ports), partition, false, resources, resize});
  }
  Ports ports = ports_of(program, kernel, sources, input_gradients, steps, resize);
  attach_tape(ports.inputs, replay ? refill.at(refills.get()) : kept);
  const auto execution = kernel.start({std::move(ports), partition, true, resources, resize});

  StopSignal stop(resources.threads);
  const auto recompute = [&](int64_t index, int64_t first_row, int64_t first, int64_t last) {
    std::vector<Layout> values = refill.at(refills.get() + index * refill.bytes());
    for (Layout& layout : values) {
      layout.first_step = first;
      layout.first_row = first_row;
    }
    Worker& replayer = replay->worker(index);
    attach_tape(replayer.ports().outputs, values);
    attach_tape(execution->worker(index).ports().inputs, values);
    replayer.load_carries(kept, first / segment);
    replayer.advance(first, last, std::ref(stop));
  };
  for_each_block(partition, resources.threads, [&](int64_t index, int64_t first_row, int64_t rows) {
    Worker& worker = execution->worker(index);
    worker.begin(first_row, rows);
    if (replay) {
      replay->worker(index).begin(first_row, rows);
    }
    for (int64_t first = (steps - 1) / segment * segment; first >= 0; first -= segment) {
      const int64_t last = std::min(first + segment, steps);
      if (replay) {
        recompute(index, first_row, first, last);
      }
      worker.advance(first, last, std::ref(stop));
    }
    worker.end();
  });
  stop.throw_if_stopped();
  execution->finish();
}

}  // namespace loopfuse
