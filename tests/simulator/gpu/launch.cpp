// The scheduler: each warp of a block runs until it has to wait for another.
#include "gpu/launch.h"

#include <fcntl.h>

#include <climits>
#include <cstdio>

#include "gpu/step.h"

namespace {

// Standard error as it was at start-up. What pytest has captured is lost when the process ends.
const int original_stderr = fcntl(2, F_DUPFD_CLOEXEC, 3);

class Scheduler {
 public:
  Scheduler(const Launch& launch, bool backwards)
      : launch_(launch), kernel_(*launch.kernel), backwards_(backwards), block_{kernel_} {
    block_.warps.resize((launch.threads + WARP_SIZE - 1) / WARP_SIZE);
    block_.local.resize(size_t(launch.threads) * kernel_.local_bytes);
    static thread_local std::vector<Lanes<u32>> register_file;
    register_file.resize(std::max(register_file.size(), block_.warps.size() * kernel_.slots + 1));
    for (int index = 0; Warp& warp : block_.warps) {
      warp.slots = &register_file[size_t(index) * kernel_.slots];
      warp.index = index++;
      auto fill = [&](int slot, u64 value) {
        warp.slots[slot].fill(value);
        warp.slots[slot + 1].fill(value >> 32);
      };
      for (auto [value, slot] : kernel_.constant_slots) fill(slot, value);
      for (auto& parameter : kernel_.parameters) {
        fill(parameter.slot, reinterpret_cast<u64>(&launch.parameters[parameter.offset]));
      }
    }
  }

  Counts run() {
    try {
      for (u64 n = 0; n < launch_.blocks(); n++) {
        start_block(backwards_ ? launch_.blocks() - 1 - n : n);
        run_block();
      }
    } catch (const std::exception& error) {
      dprintf(original_stderr, "\nsimulator: %s\n  in %s, program %u, warp %d\n  at %s\n",
              error.what(), kernel_.name.c_str(), position_[0], warp_index_,
              instruction_->text.c_str());
      abort();
    }
    return block_.counts;
  }

 private:
  const Launch& launch_;
  const Kernel& kernel_;
  const bool backwards_;
  Block block_;
  std::array<u32, 3> position_;  // of the block in the grid
  // Where a fault happened.
  int warp_index_ = 0;
  const Instruction* instruction_ = &kernel_.code[0];

  void start_block(u64 number) {
    auto [width, height, _] = launch_.grid;
    position_ = {u32(number % width), u32(number / width % height), u32(number / width / height)};
    block_.shared.assign(SHARED_BASE + launch_.shared_bytes, POISON);
    block_.wgmma_readers.assign(block_.shared.size() / CHUNK + 1, 0);
    block_.arrivals = {};
    for (Warp& warp : block_.warps) {
      warp.next.fill(0);
      warp.live = low_bits(ALL_LANES, launch_.threads - WARP_SIZE * warp.index);
      warp.barrier = NO_BARRIER;
      warp.bytes_requested = 0;
      warp.copies.clear();
      warp.wgmma_reads.clear();
      for (auto& [name, slot] : kernel_.special_slots) warp.slots[slot] = special(name, warp);
    }
  }

  Lanes<u32> special(const std::string& name, const Warp& warp) const {
    auto counting_from = [](u32 first) { return tabulate([=](int lane) { return first + lane; }); };
    auto all = [](u32 value) { return tabulate([=](int) { return value; }); };
    int axis = name.back() - 'x';
    if (name == "%laneid") return counting_from(0);
    if (name.starts_with("%tid.")) return axis ? all(0) : counting_from(WARP_SIZE * warp.index);
    if (name.starts_with("%ntid.")) return all(axis ? 1 : launch_.threads);
    // A cluster is one block.
    if (name.starts_with("%ctaid.") || name.starts_with("%clusterid.")) return all(position_[axis]);
    if (name.starts_with("%nctaid.") || name.starts_with("%nclusterid."))
      return all(launch_.grid[axis]);
    fault(("this name is not simulated: " + name).c_str());
  }

  void run_block() {
    auto& warps = block_.warps;
    while (std::ranges::any_of(warps, &Warp::live)) {
      block_.progressed = false;
      for (size_t n = 0; n < warps.size(); n++) {
        Warp& warp = warps[backwards_ ? warps.size() - 1 - n : n];
        if (warp.live && warp.barrier == NO_BARRIER) run_warp(warp);
      }
      if (!block_.progressed) fault("deadlock: every warp waits for another");
    }
  }

  // The lanes that are furthest behind go first, so that lanes which diverged meet again.
  void run_warp(Warp& warp) {
    warp_index_ = warp.index;
    warp.yields = false;
    u32 parked = 0;  // the lanes that wait for the rest at an instruction that needs them all
    while (warp.live && !warp.yields) {
      int first = INT_MAX, second = INT_MAX;
      u32 together = 0;
      for (int lane : LanesIn{warp.live & ~parked}) first = std::min(first, warp.next[lane]);
      if (first == INT_MAX) fault("deadlock: a warp's lanes wait at different places");
      for (int lane : LanesIn{warp.live}) {
        if (warp.next[lane] == first) together |= 1u << lane;
        if (warp.next[lane] > first) second = std::min(second, warp.next[lane]);
      }
      run_lanes(warp, together, first, second, parked);
    }
  }

  // Runs lanes that are at one instruction, until they reach `stop`, branch or have to wait.
  void run_lanes(Warp& warp, u32 lanes, int next, int stop, u32& parked) {
    u32 branched = 0;
    for (; next != stop && !branched && !warp.yields; next++) {
      const Instruction& instruction = *(instruction_ = &kernel_.code[next]);
      if (instruction.needs_whole_warp) {
        parked = lanes == warp.live ? 0 : parked | lanes;
        if (parked) break;
      }
      block_.counts.instructions++;
      u32 active = lanes;
      if (instruction.guard >= 0) {
        u32 holds = lanes_where(warp.slots[instruction.guard]);
        active &= instruction.guard_negated ? ~holds : holds;
        if (!active) continue;
      }
      Step step{block_, warp, instruction, active};
      if (instruction.handler) {
        instruction.handler(step);
      } else {
        change_flow(step);
        branched = active;
      }
    }
    for (int lane : LanesIn{lanes & ~branched}) warp.next[lane] = next;
  }

  void change_flow(Step& step) {
    switch (step.instruction.flow) {
      case Instruction::BRANCH:
        for (int lane : step.lanes()) {
          u32 choice = step.operands() ? step.slot(0)[lane] : 0;
          step.warp.next[lane] = step.instruction.targets.at(choice);
        }
        return;
      case Instruction::EXIT:
        step.warp.live &= ~step.active;
        block_.progressed = true;
        return;
      case Instruction::NEXT:
        step.unsupported();
    }
  }
};

}  // namespace

Counts execute(const Launch& launch, bool backwards) { return Scheduler(launch, backwards).run(); }
