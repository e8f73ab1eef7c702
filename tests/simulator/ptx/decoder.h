// Decodes PTX text into a `Kernel`.
#pragma once

#include "ptx/kernel.h"

// The kernel has no code if the PTX has no entry of that name. Calls are inlined.
Kernel* decode_kernel(const std::string& ptx, const std::string& name);
