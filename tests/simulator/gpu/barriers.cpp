// Synchronisation between warps.
#include "gpu/barriers.h"

#include <cstring>
#include <utility>

#include "gpu/handlers.h"
#include "gpu/step.h"

namespace {

// The simulator's own use of an mbarrier's eight bytes.
struct Mbarrier {
  u16 expected, pending;
  s32 bytes : 31;
  u32 phase : 1;
};

Mbarrier& mbarrier_at(Block& block, u64 address) {
  return *reinterpret_cast<Mbarrier*>(block.shared_to_write(address, 8, 8));
}

void mbarrier(Step& step) {
  bool arrives = step.has("arrive"), waits = step.has("parity");
  int address = arrives || waits;  // these have a result first
  auto addresses = step.addresses(address);
  for (int lane : step.lanes()) {
    Mbarrier& barrier = mbarrier_at(step.block, addresses[lane]);
    u32 number = step.operands() > address + 1 ? step.slot(address + 1)[lane] : 1;
    if (step.has("init")) {
      barrier = {u16(number), u16(number)};
    } else if (step.has("inval")) {
      memset(&barrier, POISON, sizeof barrier);
    } else if (waits) {
      bool has_passed = barrier.phase != (number & 1);
      step.slot(0)[lane] = has_passed;
      step.warp.yields |= !has_passed;
    } else if (step.has("expect_tx")) {
      arrive_on_mbarrier(step.block, addresses[lane], arrives, number);
    } else if (arrives) {
      arrive_on_mbarrier(step.block, addresses[lane], number, 0);
    } else {
      step.unsupported();
    }
  }
}

// `bar` and `barrier`
void named_barrier(Step& step) {
  if (step.has("warp")) return;
  if (step.has("red") || step.has("cluster")) step.unsupported();
  Block& block = step.block;
  int name = step.uniform(0);
  u32 needed = step.operands() > 1 ? step.uniform(1)
                                   : WARP_SIZE * std::ranges::count_if(block.warps, &Warp::live);
  if (!step.has("arrive")) {
    step.warp.barrier = name;
    step.warp.yields = true;
  }
  block.progressed = true;
  if ((block.arrivals.at(name) += WARP_SIZE) < needed) return;
  block.arrivals[name] = 0;
  for (Warp& warp : block.warps) {
    if (warp.barrier == name) warp.barrier = NO_BARRIER;
  }
}

// Launches never overlap here, so there is nothing to wait for.
void grid_dependency(Step& step) {
  if (step.has("wait"))
    step.block.counts.early_bytes += std::exchange(step.warp.bytes_requested, 0);
}

void do_nothing(Step&) {}

}  // namespace

void arrive_on_mbarrier(Block& block, u64 address, int arrivals, s32 bytes) {
  Mbarrier& barrier = mbarrier_at(block, address);
  if (barrier.expected == (POISON << 8 | POISON)) fault("this mbarrier is not initialised");
  if (arrivals > barrier.pending) fault("this mbarrier has too many arrivals");
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (!barrier.pending && !barrier.bytes) {
    barrier.phase ^= 1;
    barrier.pending = barrier.expected;
  }
  block.progressed = true;
}

const Handlers BARRIER_HANDLERS = {
    {"bar", named_barrier},     {"barrier", named_barrier},
    {"mbarrier", mbarrier},     {"griddepcontrol", grid_dependency},
    {"fence", do_nothing},      {"membar", do_nothing},
    {"setmaxnreg", do_nothing},
};
