// The functions that execute instructions, by opcode. Each table has a file of its own.
#pragma once

#include "ptx/kernel.h"

extern const Handlers INTEGER_HANDLERS, FLOAT_HANDLERS, CONVERSION_HANDLERS, COMPARISON_HANDLERS,
    MEMORY_HANDLERS, COPY_HANDLERS, BARRIER_HANDLERS, LANE_HANDLERS, TENSOR_CORE_HANDLERS;
