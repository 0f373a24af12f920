#include "emit/emit_resident.h"

#include <algorithm>

#include "emit/spelling.h"
#include "schedule/held_weights.h"

namespace loopfuse {
namespace {

using Traffic = OnChip::Traffic;

class ResidentEmitter {
 public:
  ResidentEmitter(Writer& out, const Schedule& schedule, const DeviceSchedule& device)
      : out_(out),
        schedule_(schedule),
        step_(device.in(Phase::Step)),
        residence_(*device.residence) {}

  void run() {
    out_.line("lf::Crew<{}, {}> crew(frame);", residence_.blocks, residence_.threads);
    out_.line("const auto [first, last] = frame.part.steps;");
    if (residence_.blocks == 1) {
      emit_block();
      return;
    }
    emit_weights();
    out_.open("for (lf::Index t = first; t < last; ++t)");
    for (int task = 0; task < count_of(step_); ++task) {
      emit_wait(task);
      emit_call(step_[task]);
    }
    out_.close();
  }

 private:
  void emit_block() {
    out_.open("const auto fetch = [&](lf::Index t)");
    out_.open("if (t < last)");
    move({Traffic::Fetched}, "fetch(t)");
    out_.close();
    out_.line("lf::end_batch();");
    out_.close(";");
    out_.open("const auto flush = [&](lf::Index t)");
    move({Traffic::Written}, "flush(t)");
    move({Traffic::Recorded}, "flush(t + 1)");
    out_.close(";");

    move({Traffic::Total, Traffic::Carried, Traffic::Recorded}, "fetch(first)");
    out_.open("for (int ahead = 0; ahead < lf::kFetchedAhead; ++ahead)");
    out_.line("fetch(first + ahead);");
    out_.close();
    emit_weights();
    out_.open("for (lf::Index t = first; t < last; ++t)");
    out_.line("lf::await_batches<lf::kFetchedAhead - 1>();");
    out_.line("__syncthreads();");
    for (int task = 0; task < count_of(step_); ++task) {
      emit_wait(task);
      if (task == narrowest_task()) {
        out_.line("fetch(t + lf::kFetchedAhead);");
        out_.line("if (t > first) flush(t - 1);");
      }
      emit_call(step_[task]);
    }
    out_.close();
    out_.line("__syncthreads();");
    out_.line("flush(last - 1);");
    move({Traffic::Total, Traffic::Carried}, "flush(last)");
  }

  /// The threads that it leaves idle can move the entries of other steps meanwhile.
  [[nodiscard]] int narrowest_task() const {
    const auto busy_threads = [&](const DeviceTask& task) {
      return has_holdable_weight(task) ? residence_.threads : task.map.threads(1, 1);
    };
    return static_cast<int>(std::ranges::min_element(step_, {}, busy_threads) - step_.begin());
  }

  void move(std::initializer_list<Traffic> kinds, std::string_view call) {
    for (const auto& [slot, place] : residence_.on_chip) {
      if (std::ranges::count(kinds, place.traffic) > 0) {
        out_.line("frame.array{}.{};", slot, call);
      }
    }
  }

  void emit_weights() {
    for (const auto& [slot, h] : residence_.held) {
      out_.line("constexpr lf::Holding holding{} = {", slot);
      out_.line("    .k = {}, .n = {}, .period = {}, .positions = {}, .threads = {}, .lanes = {},",
                h.k, h.n, h.period, h.positions, h.threads, h.lanes);
      out_.line("    .terms = {}, .columns = {}, .in_registers = {}, .in_shared = {},", h.terms,
                h.columns, h.in_registers, h.in_shared);
      out_.line("    .offset = {}, .sums_offset = {}};", h.offset, h.sums_offset);
      out_.line("const lf::HeldWeight<{0}, holding{1}> weight{1}(frame.array{1}, crew.block());",
                c_type(schedule_.slots[slot].dtype), slot);
    }
  }

  void emit_wait(int task) {
    if (const Wait wait = residence_.waits[task]; wait != Wait::Nobody) {
      out_.line(wait == Wait::Crew ? "crew.wait();" : "__syncthreads();");
    }
  }

  void emit_call(const DeviceTask& task) {
    const lf::Product& p = task.product;
    if (has_holdable_weight(task)) {
      out_.open("/* {} */", task.name);
      const Id node = std::get<ProductCall>(schedule_.in(Phase::Step)[task.index]).node;
      declare_product(out_, schedule_, {p, node}, "constexpr");
      out_.line("weight{}.multiply(product, frame.array{}, frame.array{}, t, crew.rows);",
                p.b.array, p.a.array, p.c.array);
      out_.close();
    } else {
      out_.line("run_{}(frame, {lf::only(t), crew.rows}, crew.{}());", task.name,
                period_of(task) > 0 ? "team_by_spans" : "team");
    }
  }

  Writer& out_;
  const Schedule& schedule_;
  const DeviceTasks& step_;
  const Residence& residence_;
};

}  // namespace

void emit_resident_frame(Writer& out, const Schedule& schedule, const DeviceSchedule& device) {
  const Residence& residence = *device.residence;
  out.open("struct Resident : lf::Launch");
  for (const int index : device.slots) {
    const auto found = residence.on_chip.find(index);
    if (found == residence.on_chip.end()) {
      out.line("lf::Array array{};", index);
      continue;
    }
    const Slot& slot = schedule.slots[index];
    const OnChip& place = found->second;
    out.line("lf::OnChip<{}, {}, {}, {}, {}> array{};", c_type(slot.dtype), slot.elements,
             place.entries, place.offset, residence.threads, index);
  }
  out.close(";");
  out.line("static_assert(sizeof(Resident) == sizeof(Frame));");
  out.line("");
}

void emit_resident_steps(Writer& out, const Schedule& schedule, const DeviceSchedule& device) {
  ResidentEmitter(out, schedule, device).run();
}

}  // namespace loopfuse
