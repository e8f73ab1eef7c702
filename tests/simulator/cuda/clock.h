// A made-up clock, which only gives timers something to read. It is not a model of the card.
#pragma once

#include "gpu/launch.h"

// Whether this thread is between two timed events.
inline thread_local bool is_timing;

// Executes a launch and advances the clock. While `is_timing`, one that has run before is skipped.
void run_on_clock(const Launch& launch);
