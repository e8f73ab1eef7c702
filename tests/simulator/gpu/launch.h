// A kernel launch, and what it executed.
#pragma once

#include <array>

#include "ptx/kernel.h"

struct Launch {
  const Kernel* kernel;
  std::vector<u8> parameters;
  std::array<u32, 3> grid;
  int threads;
  u32 shared_bytes;

  u64 blocks() const { return u64(grid[0]) * grid[1] * grid[2]; }
};

struct Counts {
  u64 instructions = 0;  // of whole warps
  u64 flops = 0;         // on tensor cores
  // Accesses to global memory, the 32-byte sectors that they touch, and the bytes that they ask
  // for.
  u64 requests = 0, sectors = 0, bytes = 0;
  u64 early_bytes = 0;  // asked for before `griddepcontrol.wait`
};

// Runs the blocks one at a time. A fault ends the process: on a GPU too, nothing works after one.
Counts execute(const Launch& launch, bool backwards);
