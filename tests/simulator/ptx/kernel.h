// A decoded PTX kernel: its instructions, and the register slots that they work on.
#pragma once

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

// Where dynamic shared memory starts on an H100.
constexpr u32 SHARED_BASE = 1024;
// The slot of `_`, which discards what is written to it.
constexpr int DISCARD = 0;

// A type suffix, such as `.s32` or `.f16x2`.
struct Type {
  enum Kind { UNSIGNED, SIGNED, FLOAT, BFLOAT, TF32, E4M3, E5M2 };
  Kind kind = UNSIGNED;
  int bits = 32;  // of one element
  int elements = 1;

  bool is_float() const { return kind >= FLOAT; }
};

// The words that may follow an opcode, other than types and cache hints.
// clang-format off
constexpr std::string_view MODIFIERS[] = {
    // Arithmetic
    "approx", "cc", "clamp", "finite", "ftz", "full", "hi", "infinite", "l", "lo", "NaN", "r",
    "relu", "sat", "satfinite", "shiftamt", "to", "wide", "wrap",
    // Rounding
    "rm", "rmi", "rn", "rna", "rni", "rp", "rpi", "rz", "rzi",
    // Memory
    "bulk", "cluster", "const", "global", "im2col", "local", "m8n8", "mbarrier", "multicast",
    "param", "prefetch", "reduce", "shared", "tensor", "trans",
    // Atomics, and exchanges between lanes
    "add", "all", "and", "any", "ballot", "bfly", "cas", "down", "exch", "idx", "max", "min", "or",
    "up", "xor",
    // Synchronisation
    "arrive", "commit_group", "expect_tx", "fence", "init", "inval", "parity", "red", "wait",
    "wait_all", "wait_group", "warp",
};
// clang-format on

// One of MODIFIERS. It is looked up as the simulator compiles, so a misspelling is an error.
struct Modifier {
  size_t bit = 0;
  consteval Modifier(const char* word) {
    while (MODIFIERS[bit] != word) bit++;
  }
};

// A register or a constant; a list of them, as in `{a, b}` and `p|q`; or an address.
struct Operand {
  std::vector<int> slots;
  bool wide = false;     // whether it has 64 bits, of which the next slot holds the upper 32
  bool negated = false;  // `!p`
  s64 offset = 0;        // `[a + offset]`
};

class Step;
using Handler = void (*)(Step&);
using Handlers = std::map<std::string, Handler>;

struct Instruction {
  enum Flow { NEXT, BRANCH, EXIT };
  Flow flow = NEXT;
  Handler handler = nullptr;  // null if the instruction is not simulated
  int guard = -1;             // the slot of `@p`
  bool guard_negated = false;
  bool needs_whole_warp = false;
  int comparison = 0;  // the outcomes for which a `setp` holds
  std::bitset<std::size(MODIFIERS)> modifiers;
  std::vector<Type> types;
  std::vector<Operand> operands;
  std::vector<int> targets;  // of a branch, whose operand, if it has one, chooses among them
  std::string text;

  bool has(Modifier modifier) const { return modifiers[modifier.bit]; }
};

// The outcomes of comparing two numbers.
enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

// A slot holds 32 bits for each lane of a warp. Constants have slots too.
struct Kernel {
  struct Parameter {
    int offset, size;
    int slot;  // of its address
  };

  std::string name;
  std::vector<Instruction> code;
  std::vector<Parameter> parameters;
  std::map<u64, int> constant_slots;
  std::map<std::string, int> special_slots;  // `%tid.x` and the like
  std::deque<std::vector<u8>> globals;       // the module's variables, such as libdevice's tables
  int slots = DISCARD + 2;
  int parameter_bytes = 0;
  int local_bytes = 0;  // for each thread
  int required_threads = 0;
  u32 shared_limit = 48 << 10;
};
