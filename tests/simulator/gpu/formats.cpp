#include "gpu/formats.h"

#include <cmath>

namespace {

struct Format {
  int fraction_bits, least_exponent;
  double largest;
};

Format format_of(Type type) {
  switch (type.kind) {
    case Type::E4M3:
      return {3, -6, 448};
    case Type::E5M2:
      return {2, -14, 57344};
    case Type::BFLOAT:
      return {7, -126, 0x1.FEp127};
    case Type::TF32:
      return {10, -126, 0x1.FFCp127};
    default:
      return type.bits == 16 ? Format{10, -14, 65504} : Format{23, -126, 0x1.FFFFFEp127};
  }
}

constexpr u32 TF32_MASK = ~0x1FFFu;

double rounded_to(double value, Format format) {
  if (!std::isfinite(value) || value == 0) return value;
  int unit = std::max(ilogb(value), format.least_exponent) - format.fraction_bits;
  return ldexp(nearbyint(ldexp(value, -unit)), unit);
}

// An inexact result gets an odd last bit, so that rounding it again is as good as rounding once.
u32 rounded_to_odd(double value) {
  float near = value;
  u32 toward_zero = std::bit_cast<u32>(near) - (fabs(near) > fabs(value));
  return value != value ? CANONICAL_NAN : toward_zero | (near != value);
}

std::array<float, 256> fp8_values(Type::Kind kind) {
  Format format = format_of({kind});
  std::array<float, 256> values;
  for (int bits = 0; bits < 128; bits++) {
    int exponent = bits >> format.fraction_bits, fraction = low_bits(bits, format.fraction_bits);
    int significand = exponent ? fraction + (1 << format.fraction_bits) : fraction;
    int unit = std::max(exponent - 1, 0) + format.least_exponent - format.fraction_bits;
    float size = ldexp(significand, unit);
    values[bits] = size <= format.largest ? size : fraction ? NAN : INFINITY;
    values[bits + 128] = -values[bits];
  }
  return values;
}

u32 fp8_bits(double value, Format format) {
  if (value != value) return 0x7F;
  double size = fmin(rounded_to(fabs(value), format), format.largest);
  int exponent = size ? std::max(ilogb(size), format.least_exponent) : format.least_exponent;
  int significand = ldexp(size, format.fraction_bits - exponent);
  int sign = std::signbit(value) ? 0x80 : 0;
  return sign | (((exponent - format.least_exponent) << format.fraction_bits) + significand);
}

Lanes<float> decode_halves(const Lanes<u32>& bits) {
  auto halves = tabulate([&](int l) -> u16 { return bits[l]; });
  Lanes<float> values;
  for (int l = 0; l < WARP_SIZE; l += 8) {
    _mm256_store_ps(&values[l], _mm256_cvtph_ps(*reinterpret_cast<__m128i*>(&halves[l])));
  }
  return values;
}

Lanes<u32> encode_halves(const Lanes<u32>& singles) {
  Lanes<u16> halves;
  for (int l = 0; l < WARP_SIZE; l += 8) {
    __m256 eight = _mm256_load_ps(reinterpret_cast<const float*>(&singles[l]));
    *reinterpret_cast<__m128i*>(&halves[l]) = _mm256_cvtps_ph(eight, _MM_FROUND_CUR_DIRECTION);
  }
  return tabulate([&](int l) -> u32 { return halves[l]; });
}

Lanes<u32> encode_singles(const Lanes<double>& values) {
  return tabulate([&](int l) {
    float single = values[l];
    return single != single ? CANONICAL_NAN : std::bit_cast<u32>(single);
  });
}

}  // namespace

Lanes<float> decode_floats(const Lanes<u32>& bits, Type type) {
  static const auto e4m3 = fp8_values(Type::E4M3), e5m2 = fp8_values(Type::E5M2);
  switch (type.kind) {
    case Type::E4M3:
      return tabulate([&](int l) { return e4m3[u8(bits[l])]; });
    case Type::E5M2:
      return tabulate([&](int l) { return e5m2[u8(bits[l])]; });
    case Type::BFLOAT:
      return tabulate([&](int l) { return std::bit_cast<float>(bits[l] << 16); });
    case Type::TF32:
      return tabulate([&](int l) { return std::bit_cast<float>(bits[l] & TF32_MASK); });
    default:
      return type.bits == 16 ? decode_halves(bits) : std::bit_cast<Lanes<float>>(bits);
  }
}

Lanes<u32> encode_floats(const Lanes<double>& values, Type type) {
  Format format = format_of(type);
  if (type.bits == 8) return tabulate([&](int l) { return fp8_bits(values[l], format); });
  if (type.kind == Type::FLOAT && type.bits == 32) return encode_singles(values);
  auto singles = tabulate([&](int l) { return rounded_to_odd(values[l]); });
  if (type.kind == Type::FLOAT) return encode_halves(singles);
  if (type.kind == Type::BFLOAT && fegetround() == FE_TONEAREST) {
    return tabulate([&](int l) -> u32 {
      u32 half_way = singles[l] == CANONICAL_NAN ? 0 : 0x7FFF + (singles[l] >> 16 & 1);
      return (singles[l] + half_way) >> 16;
    });
  }
  singles = encode_singles(tabulate([&](int l) { return rounded_to(values[l], format); }));
  return tabulate(
      [&](int l) { return type.bits == 16 ? singles[l] >> 16 : singles[l] & TF32_MASK; });
}

Lanes<double> read_floats(const Step& step, int n, Type type, int element) {
  if (type.bits == 64) return step.read<double>(n);
  auto bits =
      tabulate([&, &whole = step.slot(n)](int l) { return whole[l] >> element * type.bits; });
  auto values = decode_floats(bits, type);
  bool flushes = step.has("ftz") && type.bits == 32;
  return tabulate([&](int l) -> double { return flushes ? flush_denormal(values[l]) : values[l]; });
}

Lanes<u64> result_bits(const Step& step, Lanes<double> values, Type type) {
  auto change = [&](auto function) {
    values = tabulate([&](int l) { return function(values[l]); });
  };
  if (step.has("sat")) change([](double x) { return x > 0 ? std::min(x, 1.0) : 0; });
  if (step.has("relu")) change([](double x) { return x < 0 ? 0 : x; });
  if (step.has("satfinite")) {
    change(
        [largest = format_of(type).largest](double x) { return std::clamp(x, -largest, largest); });
  }
  if (step.has("ftz") && type.bits == 32) change(flush_denormal<double>);
  if (type.bits == 64) return std::bit_cast<Lanes<u64>>(values);
  return tabulate([bits = encode_floats(values, type)](int l) -> u64 { return bits[l]; });
}
