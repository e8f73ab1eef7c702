// Matrix products, `mma` and `wgmma`, and the loads and stores of their fragments.
//
// A warp computes 16 rows. Of each 8x8 tile of the result, lane `l` holds row `l / 4`, and columns
// `2 * (l % 4)` and the one after, in two registers.
#include <cstring>

#include "gpu/formats.h"
#include "gpu/handlers.h"

namespace {

// Every form multiplies along 32 bytes of each operand, or fewer.
constexpr int DEPTH_BYTES = 32;

// Eight rows of A or eight columns of B, as one vector for each step along K.
struct Panel {
  __m256 at[DEPTH_BYTES];
};

Lanes<float> decode_factors(const Lanes<u32>& bits, Type type) {
  if (type.is_float()) return decode_floats(bits, type);
  if (type.bits != 8) Step::unsupported();
  return tabulate(
      [&](int l) -> float { return type.kind == Type::SIGNED ? s8(bits[l]) : u8(bits[l]); });
}

// Four lanes in a row hold a chunk along K. These are the `chunk`-th of the panel's two.
void read_fragment(const Lanes<u32>& fragment, Type type, int chunk, Panel& panel) {
  int each = 32 / type.bits;
  for (int element = 0; element < each; element++) {
    auto bits = tabulate([&](int l) { return fragment[l] >> element * type.bits; });
    auto values = decode_factors(bits, type);
    for (int quad = 0; quad < 4; quad++) {
      const float* v = &values[quad];
      panel.at[(4 * chunk + quad) * each + element] =
          __m256{v[0], v[4], v[8], v[12], v[16], v[20], v[24], v[28]};
    }
  }
}

void transpose(__m256* rows) {
  __m256 pairs[8], quads[8];
  for (int n = 0; n < 8; n += 2) {
    pairs[n] = _mm256_unpacklo_ps(rows[n], rows[n + 1]);
    pairs[n + 1] = _mm256_unpackhi_ps(rows[n], rows[n + 1]);
  }
  for (int n : {0, 1, 4, 5}) {
    quads[n + n % 2] = _mm256_shuffle_ps(pairs[n], pairs[n + 2], 0x44);
    quads[n + n % 2 + 1] = _mm256_shuffle_ps(pairs[n], pairs[n + 2], 0xEE);
  }
  for (int n = 0; n < 4; n++) {
    rows[n] = _mm256_permute2f128_ps(quads[n], quads[n + 4], 0x20);
    rows[n + 4] = _mm256_permute2f128_ps(quads[n], quads[n + 4], 0x31);
  }
}

// An operand of `wgmma` in shared memory, as its descriptor gives it.
class SharedMatrix {
 public:
  SharedMatrix(Step& step, u64 descriptor, Type type, bool transposed)
      : step_(step),
        type_(type),
        transposed_(transposed),
        start_(field(descriptor)),
        leading_(field(descriptor >> 16)),
        stride_(field(descriptor >> 32)),
        width_(descriptor >> 62 ? 256 >> (descriptor >> 62) : CHUNK) {}

  // `first` is a multiple of eight.
  void read(int first, Panel& panel) {
    bool is_swizzled = width_ > CHUNK;
    if (transposed_) {  // only 16-bit types can be, so a chunk is one step of the panel
      u32 across = is_swizzled ? leading_ : stride_, along = is_swizzled ? stride_ : leading_;
      u32 offset = 2 * first % width_ + 2 * first / width_ * across;
      for (int k = 0; k < 16; k++)
        panel.at[k] = halves(chunk(offset + k % 8 * width_ + k / 8 * along));
      return;
    }
    for (int half = 0; half < 2; half++) {
      u32 offset = first / 8 * stride_ + half * (is_swizzled ? CHUNK : leading_);
      if (type_.bits == 16) {
        for (int row = 0; row < 8; row++)
          panel.at[8 * half + row] = halves(chunk(offset + row * width_));
        transpose(&panel.at[8 * half]);
      } else {
        Lanes<u32> fragment;
        for (int row = 0; row < 8; row++)
          memcpy(&fragment[4 * row], chunk(offset + row * width_), CHUNK);
        read_fragment(fragment, type_, half, panel);
      }
    }
  }

 private:
  Step& step_;
  const Type type_;
  const bool transposed_;
  const u32 start_, leading_, stride_, width_;

  static u32 field(u64 bits) { return (bits & 0x3FFF) * CHUNK; }

  // It counts as being read until the warp waits for the product.
  const u8* chunk(u32 offset) {
    u32 address = swizzled(start_ + offset, width_);
    const u8* data = step_.block.shared_to_read(address, CHUNK, CHUNK);
    step_.block.wgmma_readers[address / CHUNK]++;
    step_.warp.wgmma_reads.add(address / CHUNK);
    return data;
  }

  __m256 halves(const u8* data) const {
    __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(data));
    if (type_.kind == Type::FLOAT) return _mm256_cvtph_ps(bits);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
  }
};

// A warp's 16 rows of A, spread over the lanes that hold the same rows of the result.
class Product {
 public:
  static constexpr int NO_ADDEND = -1;

  Product(Step& step, const Panel (&rows)[2], int depth) : step_(step), depth_(depth) {
    if (step.type().bits != 32) step.unsupported();
    for (int k = 0; k < depth; k++) {
      for (int n = 0; n < 8; n++) {
        int row = n % 4 * 2;
        __m256i lanes = _mm256_set_m128i(_mm_set1_epi32(row + 1), _mm_set1_epi32(row));
        rows_[k][n] = _mm256_permutevar8x32_ps(rows[n / 4].at[k], lanes);
      }
    }
  }

  // Writes four registers of the result from `first` on, with those of operand `addend` added.
  void multiply(const Panel& columns, int first, int addend) {
    for (int odd = 0; odd < 2; odd++) {
      __m256i lanes =
          _mm256_add_epi32(_mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6), _mm256_set1_epi32(odd));
      __m256 sums[8] = {};
      for (int k = 0; k < depth_; k++) {
        __m256 factor = _mm256_permutevar8x32_ps(columns.at[k], lanes);
#pragma GCC unroll 8
        for (int n = 0; n < 8; n++) sums[n] = _mm256_fmadd_ps(rows_[k][n], factor, sums[n]);
      }
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++)
        accumulate(&sums[4 * half], first + 2 * half + odd, addend);
    }
    step_.block.counts.flops += 2 * 16 * 8 * depth_;
  }

 private:
  Step& step_;
  const int depth_;
  __m256 rows_[DEPTH_BYTES][8];

  void accumulate(const __m256* sums, int part, int addend) {
    static const Lanes<u32> zeros{};
    auto before =
        reinterpret_cast<const __m256*>(addend == NO_ADDEND ? &zeros : &step_.slot(addend, part));
    auto after = reinterpret_cast<__m256*>(&step_.slot(0, part));
    bool is_float = step_.type().is_float();
    for (int n = 0; n < 4; n++) {
      // Sums of 32 products of bytes are exact in fp32.
      __m256i whole = _mm256_add_epi32(_mm256_castps_si256(before[n]), _mm256_cvtps_epi32(sums[n]));
      after[n] = is_float ? before[n] + sums[n] : _mm256_castsi256_ps(whole);
    }
  }
};

// Reads A from the registers of operand 1, and returns its depth.
int read_row_fragments(const Step& step, Panel (&rows)[2]) {
  for (int n = 0; n < step.parts(1); n++)
    read_fragment(step.slot(1, n), step.type(1), n / 2, rows[n % 2]);
  return step.parts(1) / 2 * 8 * CHUNK / step.type(1).bits;
}

void mma(Step& step) {
  if (step.type().bits != 32 || step.parts(0) != 4) step.unsupported();
  Panel rows[2], columns;
  int depth = read_row_fragments(step, rows);
  for (int n = 0; n < step.parts(2); n++) read_fragment(step.slot(2, n), step.type(2), n, columns);
  Product(step, rows, depth).multiply(columns, 0, 3);
}

// `d, a, b, adds to d, scale a, scale b, transpose a, transpose b`, as far as the types have them.
void start_wgmma(Step& step) {
  if (step.type().is_float() && (step.uniform(4) != 1 || step.uniform(5) != 1)) step.unsupported();
  bool can_transpose = step.type(1).bits == 16;
  Panel rows[2], columns;
  if (step.parts(1) > 1) {
    read_row_fragments(step, rows);
  } else {
    SharedMatrix a(step, step.uniform<u64>(1), step.type(1), can_transpose && step.uniform(6));
    for (int half = 0; half < 2; half++) a.read(step.warp.index % 4 * 16 + 8 * half, rows[half]);
  }
  SharedMatrix b(step, step.uniform<u64>(2), step.type(2),
                 can_transpose && step.uniform(step.operands() - 1));
  Product product(step, rows, 8 * DEPTH_BYTES / step.type(1).bits);
  int addend = step.uniform(3) & 1 ? 0 : Product::NO_ADDEND;
  for (int tile = 0; tile < step.parts(0) / 4; tile++) {
    b.read(8 * tile, columns);
    product.multiply(columns, 4 * tile, addend);
  }
}

// The result is there at once. Only the reads of shared memory last until the wait.
void wgmma(Step& step) {
  auto& reads = step.warp.wgmma_reads;
  if (step.has("commit_group")) {
    reads.commit();
  } else if (step.has("wait_group")) {
    reads.wait(step.uniform(0), [&](u16 chunk) { step.block.wgmma_readers[chunk]--; });
  } else if (!step.has("fence")) {
    start_wgmma(step);
  }
}

// An 8x8 matrix of 16-bit elements, as one register holds it across the warp.
using Matrix = std::array<std::array<u16, 8>, 8>;

Matrix oriented(const Step& step, const Matrix& matrix) {
  if (!step.has("m8n8")) step.unsupported();
  if (!step.has("trans")) return matrix;
  Matrix result;
  for (int row = 0; row < 8; row++) {
    for (int column = 0; column < 8; column++) result[row][column] = matrix[column][row];
  }
  return result;
}

// Each lane gives the address of one row of one matrix.
void load_matrices(Step& step) {
  auto addresses = step.addresses(1);
  for (int n = 0; n < step.parts(0); n++) {
    Matrix matrix;
    for (int row = 0; row < 8; row++) {
      memcpy(&matrix[row], step.block.shared_to_read(addresses[8 * n + row], CHUNK, CHUNK), CHUNK);
    }
    step.slot(0, n) = std::bit_cast<Lanes<u32>>(oriented(step, matrix));
  }
}

void store_matrices(Step& step) {
  auto addresses = step.addresses(0);
  for (int n = 0; n < step.parts(1); n++) {
    Matrix matrix = oriented(step, std::bit_cast<Matrix>(step.slot(1, n)));
    for (int row = 0; row < 8; row++) {
      memcpy(step.block.shared_to_write(addresses[8 * n + row], CHUNK, CHUNK), &matrix[row], CHUNK);
    }
  }
}

}  // namespace

const Handlers TENSOR_CORE_HANDLERS = {
    {"mma", mma}, {"wgmma", wgmma}, {"ldmatrix", load_matrices}, {"stmatrix", store_matrices}};
