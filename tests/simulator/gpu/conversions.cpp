// Moves between registers, and conversions between types.
#include <cmath>
#include <limits>

#include "gpu/formats.h"
#include "gpu/handlers.h"

namespace {

// `mov`, which also packs a list into one register and unpacks it again.
void move_bits(Step& step) {
  int results = step.parts(0), sources = step.parts(1), bits = step.type().bits;
  if (results == 1 && sources == 1) {
    return bits == 64 ? step.write(0, step.read<u64>(1)) : step.write(0, step.read<u32>(1));
  }
  int width = bits / std::max(results, sources);
  auto repack = [&]<class Whole>(Whole) {
    Lanes<Whole> whole{};
    Whole mask = low_bits(~u64(0), bits / sources);
    for (int part = 0; part < sources; part++) {
      auto source = step.read<Whole>(1, part);
      whole = tabulate([&](int l) { return whole[l] | (source[l] & mask) << part * width; });
    }
    for (int part = 0; part < results; part++) {
      step.write(0, tabulate([&](int l) { return whole[l] >> part * width; }), part);
    }
  };
  bits == 64 ? repack(u64()) : repack(u32());
}

void integer_to_integer(Step& step) {
  if (step.has("sat")) step.unsupported();
  Lanes<u64> values;
  with_integer_type(step.type(1), [&]<class From>(From) {
    values = tabulate([source = step.read<From>(1)](int l) -> u64 { return source[l]; });
  });
  with_integer_type(step.type(),
                    [&]<class To>(To) { step.set([&](int l) -> To { return values[l]; }); });
}

void integer_to_float(Step& step) {
  Type type = step.type();
  with_integer_type(step.type(1), [&]<class From>(From) {
    auto source = step.read<From>(1);
    // Through double, a 64-bit integer would be rounded twice.
    auto values =
        tabulate([&](int l) { return type.bits == 32 ? float(source[l]) : double(source[l]); });
    step.write(0, result_bits(step, values, type));
  });
}

// An element of a float operand, rounded to a whole number if the instruction says so.
Lanes<double> read_source(const Step& step, int n, int element = 0) {
  auto values = read_floats(step, n, step.type(1), element);
  if (step.has("rni")) return tabulate([&](int l) { return nearbyint(values[l]); });
  if (step.has("rzi")) return tabulate([&](int l) { return trunc(values[l]); });
  if (step.has("rmi")) return tabulate([&](int l) { return floor(values[l]); });
  if (step.has("rpi")) return tabulate([&](int l) { return ceil(values[l]); });
  return values;
}

// It saturates. NaN becomes 0, or the top bit alone where either type has 64 bits.
void float_to_integer(Step& step) {
  auto values = read_source(step, 1);
  with_integer_type(step.type(), [&]<class To>(To) {
    using Limits = std::numeric_limits<To>;
    To from_nan = sizeof(To) == 8 || step.type(1).bits == 64 ? To(1) << (8 * sizeof(To) - 1) : 0;
    step.set([&](int l) -> To {
      if (values[l] != values[l]) return from_nan;
      if (values[l] >= double(Limits::max())) return Limits::max();
      return values[l] <= double(Limits::min()) ? Limits::min() : To(values[l]);
    });
  });
}

// To TF32, with ties away from zero.
void round_away_to_tf32(Step& step) {
  if (step.has("satfinite")) step.unsupported();
  auto bits = step.read<u32>(1);
  step.set([&](int l) {
    bool is_nan = std::isnan(std::bit_cast<float>(bits[l]));
    return (is_nan ? CANONICAL_NAN : bits[l] + 0x1000) & ~0x1FFFu;
  });
}

void float_to_float(Step& step) {
  Type type = step.type();
  if (step.has("rna")) return round_away_to_tf32(step);
  if (type.elements == 1) return step.write(0, result_bits(step, read_source(step, 1), type));
  // A pair comes from a pair, or from two operands, of which the first goes on top.
  bool from_pair = step.type(1).elements == 2;
  auto high = result_bits(step, read_source(step, 1, from_pair), type);
  auto low = result_bits(step, read_source(step, from_pair ? 1 : 2), type);
  step.set([&](int l) { return u32(high[l]) << type.bits | u32(low[l]); });
}

void convert(Step& step) {
  RoundingScope rounding(step);
  if (step.type(1).is_float()) {
    step.type().is_float() ? float_to_float(step) : float_to_integer(step);
  } else {
    step.type().is_float() ? integer_to_float(step) : integer_to_integer(step);
  }
}

}  // namespace

const Handlers CONVERSION_HANDLERS = {{"mov", move_bits}, {"cvt", convert}};
