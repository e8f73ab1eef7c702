// The meaning of an instruction's first word, such as `cvt.rn.f16.f32`.
#pragma once

#include <optional>

#include "ptx/kernel.h"

std::optional<Type> parse_type(const std::string& word);

// Fills in the instruction's types, modifiers and handler, and returns the bare opcode.
std::string parse_opcode(const std::string& dotted, Instruction& instruction);
