// The counts of a warp's accesses to global memory.
#pragma once

#include "gpu/step.h"

constexpr int SECTOR = 32;

// Counts one request, in which each of the lanes asks for `size` bytes.
void count_request(const Step& step, const Lanes<u64>& addresses, u32 lanes, int size);
