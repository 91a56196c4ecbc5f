// The warp-wide matrix product of cards from sm_80, and the load that feeds it.
#pragma once

#include "common/bits.cuh"
#include "ptx/thread.cuh"

namespace ptx {

// Loads four matrices of 8 rows of 16 bytes. Lane i names row i % 8 of matrix i / 8, and receives
// from each matrix word i % 4 of row i / 4.
DEVICE Bits<16> load_matrices(unsigned row_address) {
  Bits<16> bits;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.word[0]), "=r"(bits.word[1]), "=r"(bits.word[2]), "=r"(bits.word[3])
               : "r"(row_address)
               : "memory");
  return bits;
}

// From sm_90. The reverse, but each matrix is transposed: a lane's address is that of a column.
DEVICE void store_transposed_matrices(unsigned column_address, const Bits<16>& bits) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   column_address),
               "r"(bits.word[0]), "r"(bits.word[1]), "r"(bits.word[2]), "r"(bits.word[3])
               : "memory");
}

#define MMA(SHAPE_AND_TYPES)                                                        \
  asm("mma.sync.aligned." SHAPE_AND_TYPES                                           \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                  \
      : "r"(rows.word[0]), "r"(rows.word[1]), "r"(rows.word[2]), "r"(rows.word[3]), \
        "r"(columns_first), "r"(columns_second))

// sums += 16 rows x 8 columns, over 32 bytes of each.
template <Format kFormat>
DEVICE void mma(float* sums, const Bits<16>& rows, unsigned columns_first,
                unsigned columns_second) {
  if constexpr (kFormat == Format::kTf32) {
    MMA("m16n8k8.row.col.f32.tf32.tf32");
  } else if constexpr (kFormat == Format::kHalf) {
    MMA("m16n8k16.row.col.f32.f16.f16");
  } else {
    MMA("m16n8k16.row.col.f32.bf16.bf16");
  }
}

#undef MMA

}  // namespace ptx
