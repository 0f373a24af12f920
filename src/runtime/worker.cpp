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
  lanes_ = first_row + rows == partition_.rows ? partition_.last_lanes : partition_.lanes;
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

bool Worker::may_be_padded(size_t index) const {
  const bool has_rows = port_of(schedule_.loop, slots_[index]).row_axis >= 0;
  return has_rows && partition_.last_lanes < partition_.lanes;
}

bool Worker::is_copied(size_t index) const {
  return is_staged(index) || (lanes_ < partition_.lanes && may_be_padded(index));
}

void Worker::bind_ports(Level level, int64_t first, int64_t steps) {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Slot& slot = slots_[i];
    if (!slot.used || !is_port(slot) || port_of(schedule_.loop, slot).level != level) {
      continue;
    }
    const Layout& tensor = layout_of(ports_, slot);
    const lf::Array in_place{tensor.at(first, first_row_), tensor.step,
                             tensor.row * partition_.row_gap};
    const lf::Array array = is_copied(i) ? own_[i] : in_place;
    arrays_[i] = is_backward_ ? reversed(array, steps) : array;
    if (is_copied(i) && slot.storage == Storage::Input) {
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
    if (tensor.data != nullptr && is_copied(i) && (has_rows || first_row_ == 0)) {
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
  const Port& port = port_of(schedule_.loop, slots_[slot]);
  Node node = resized(schedule_.loop.graph[port.node], resize_);
  Layout own{own_[slot].data, own_[slot].step, own_[slot].row};
  Layout tensor = layout_of(ports_, slots_[slot]);
  tensor.data = tensor.at(first, first_row_);
  tensor.row *= partition_.row_gap;
  const bool is_padded = port.row_axis >= 0 && lanes_ < partition_.lanes;
  if (is_padded) {
    own = with_strides(own, node);
    tensor = with_strides(tensor, node);
    node.shape[port.row_axis] = node.shape[port.row_axis] / partition_.lanes * lanes_;
  }
  const bool is_input = slots_[slot].storage == Storage::Input;
  StridedCopy copy =
      is_input ? copy_of(own, tensor, node, steps, rows) : copy_of(tensor, own, node, steps, rows);
  copy.is_of_sizes = holds_sizes(slot);
  perform(copy);
  if (is_padded && is_input) {
    perform(padding_of(own, node, port.row_axis, steps));
  }
}

/// The idle lanes repeat the last row, so that they meet no fault that it does not.
StridedCopy Worker::padding_of(const Layout& own, Node filled, int row_axis, int64_t steps) const {
  filled.shape[row_axis] /= lanes_;
  const int64_t lane_bytes = filled.shape[row_axis] * own.strides[row_axis];
  const Layout last{own.data + (lanes_ - 1) * lane_bytes, own.step, 0, own.strides};
  const Layout idle{own.data + lanes_ * lane_bytes, own.step, lane_bytes, own.strides};
  return copy_of(idle, last, filled, steps, partition_.lanes - lanes_);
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
