// The barriers in shared memory, on which tensor copies arrive too.
#pragma once

#include "gpu/block.h"

// Adds `arrivals` to the mbarrier at an address, and `bytes` to those that it still expects.
void arrive_on_mbarrier(Block& block, u64 address, int arrivals, s32 bytes);
