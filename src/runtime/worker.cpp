#include "runtime/worker.h"

#include <algorithm>

namespace loopfuse {

Worker::Worker(const Schedule& schedule, const Assignment& assignment)
    : schedule_(schedule),
      resize_(assignment.resize),
      slots_(schedule.slots),
      ports_(assignment.ports),
      partition_(assignment.partition),
      is_backward_(assignment.is_backward),
      own_(schedule.slots.size()),
      resources_(assignment.resources) {
  for (Slot& slot : slots_) {
    slot.elements = resize_(slot.elements);
  }
}

void Worker::begin(int64_t first_row, int64_t rows) {
  first_row_ = first_row;
  rows_ = rows;
  bind_ports(Level::Row, 0, 1);
  run_for_rows(Phase::Begin);
}

void Worker::advance(int64_t first, int64_t last, const std::function<bool()>& should_stop) {
  for (int64_t done = 0; done < last - first && !should_stop(); done += partition_.chunk_steps) {
    const int64_t steps = std::min(partition_.chunk_steps, last - first - done);
    const int64_t start = is_backward_ ? last - done - steps : first + done;
    opening_step_ = is_backward_ ? start + steps - 1 : start;
    bind_ports(Level::Step, start, steps);
    run_chunk(steps);
    flush_outputs(Level::Step, start, steps);
  }
}

void Worker::end() {
  run_for_rows(Phase::End);
  flush_outputs(Level::Row, 0, 1);
}

bool Worker::holds_sizes(size_t index) const {
  return std::ranges::count(schedule_.extent_slots, static_cast<int>(index)) > 0;
}

bool Worker::is_staged(size_t index) const {
  const Slot& slot = slots_[index];
  const Layout& layout = layout_of(ports_, slot);
  const bool is_written_by_every_row = slot.storage == Storage::Output && layout.row == 0 &&
                                       partition_.rows > 1 && !is_shared(schedule_.loop, slot);
  return layout.data == nullptr || !layout.strides.empty() || is_written_by_every_row;
}

void Worker::bind_ports(Level level, int64_t first, int64_t steps) {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Slot& slot = slots_[i];
    if (!slot.used || !is_port(slot) || port_of(schedule_.loop, slot).level != level) {
      continue;
    }
    const Layout& tensor = layout_of(ports_, slot);
    const bool is_copied = is_staged(i);
    const lf::Array array =
        is_copied ? own_[i] : lf::Array{tensor.at(first, first_row_), tensor.step, tensor.row};
    arrays_[i] = is_backward_ ? reversed(array, steps) : array;
    if (is_copied && slot.storage == Storage::Input) {
      transfer(i, first, steps, level == Level::Shared ? 1 : rows_);
    }
  }
}

void Worker::flush_outputs(Level level, int64_t first, int64_t steps) const {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Slot& slot = slots_[i];
    if (slot.storage != Storage::Output || port_of(schedule_.loop, slot).level != level) {
      continue;
    }
    const Layout& tensor = layout_of(ports_, slot);
    const bool has_rows = tensor.row != 0;  // if not, the first row writes for all
    if (tensor.data != nullptr && is_staged(i) && (has_rows || first_row_ == 0)) {
      transfer(i, first, steps, has_rows ? rows_ : 1);
    }
  }
}

void Worker::call_host(int number, lf::Steps steps) {
  const HostCall& call = schedule_.host_calls[number];
  HostLink& link = host_links_.try_emplace(number, schedule_, call, resources_).first->second;
  const bool is_per_step = schedule_.loop.graph[call.results[0]].level == Level::Step;
  for (int64_t t = steps.first; t < steps.last; ++t) {
    const int64_t step = is_per_step ? opening_step_ + (is_backward_ ? -t : t) : 0;
    link.run(arrays_, t, step, [this](const StridedCopy& copy) { perform(copy); });
  }
}

/// Copies a staged input to working memory, or a staged output from it.
void Worker::transfer(size_t slot, int64_t first, int64_t steps, int64_t rows) const {
  const Slot& port = slots_[slot];
  const Node node = resized(schedule_.loop.graph[port_of(schedule_.loop, port).node], resize_);
  const Layout own{own_[slot].data, own_[slot].step, own_[slot].row};
  Layout tensor = layout_of(ports_, port);
  tensor.data = tensor.at(first, first_row_);
  StridedCopy copy = port.storage == Storage::Input ? copy_of(own, tensor, node, steps, rows)
                                                    : copy_of(tensor, own, node, steps, rows);
  copy.is_of_sizes = holds_sizes(slot);
  perform(copy);
}

void Worker::save_carries(const std::vector<Layout>& checkpoints, int64_t entry) const {
  move_carries(checkpoints, entry, /*saves=*/true);
}

void Worker::load_carries(const std::vector<Layout>& checkpoints, int64_t entry) const {
  move_carries(checkpoints, entry, /*saves=*/false);
}

void Worker::move_carries(const std::vector<Layout>& checkpoints, int64_t entry, bool saves) const {
  auto checkpoint = checkpoints.begin();
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (const Slot& slot = slots_[i]; slot.storage == Storage::Carry) {
      const Node flat{.dtype = slot.dtype, .shape = {slot.elements}};
      const Layout own{.data = arrays_[i].data, .row = arrays_[i].row};
      const Layout kept{.data = checkpoint->at(entry, first_row_), .row = checkpoint->row};
      perform(saves ? copy_of(kept, own, flat, 1, rows_) : copy_of(own, kept, flat, 1, rows_));
      ++checkpoint;
    }
  }
}

}  // namespace loopfuse
