// Loads and stores of global memory that say how the data will be used.
#pragma once

#include "common/bits.cuh"
#include "ptx/thread.cuh"

namespace ptx {

// clang-format off
#define LOAD_IF(LOAD, FLAG, REST)                                                              \
  "{ .reg .pred wanted; setp.ne.b32 wanted, " FLAG ", 0; @wanted " LOAD REST "; }"
#define LOAD_BITS(ASM, LOAD)                                                                   \
  const int flag = wanted;                                                                     \
  Bits<kBytes> bits = {};                                                                      \
  if constexpr (kBytes == 1) {                                                                 \
    unsigned widened = 0;                                                                      \
    ASM(LOAD_IF(LOAD, "%2", ".u8 %0, [%1]") : "+r"(widened) : "l"(address), "r"(flag));        \
    bits.word[0] = widened;                                                                    \
  } else if constexpr (kBytes == 2) {                                                          \
    ASM(LOAD_IF(LOAD, "%2", ".b16 %0, [%1]") : "+h"(bits.word[0]) : "l"(address), "r"(flag));  \
  } else if constexpr (kBytes == 4) {                                                          \
    ASM(LOAD_IF(LOAD, "%2", ".b32 %0, [%1]") : "+r"(bits.word[0]) : "l"(address), "r"(flag));  \
  } else if constexpr (kBytes == 8) {                                                          \
    ASM(LOAD_IF(LOAD, "%3", ".v2.b32 {%0, %1}, [%2]")                                          \
        : "+r"(bits.word[0]), "+r"(bits.word[1]) : "l"(address), "r"(flag));                   \
  } else {                                                                                     \
    _Pragma("unroll") for (int i = 0; i < kBytes / 4; i += 4) {                                \
      ASM(LOAD_IF(LOAD, "%5", ".v4.b32 {%0, %1, %2, %3}, [%4]")                                \
          : "+r"(bits.word[i]), "+r"(bits.word[i + 1]), "+r"(bits.word[i + 2]),                \
            "+r"(bits.word[i + 3])                                                             \
          : "l"(static_cast<const unsigned*>(address) + i), "r"(flag));                        \
    }                                                                                          \
  }                                                                                            \
  return bits
#define STORE_IF(REST) "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.cs" REST "; }"
// clang-format on

// A load that is not wanted touches no memory and gives zeros.
//
// The compiler may move these loads and merge equal ones, so a per-channel operand costs one load
// however many positions ask for it. Non-coherent loads are undefined on what the kernel writes.
template <int kBytes>
DEVICE Bits<kBytes> load_operand(const void* address, bool wanted = true) {
  if constexpr (kInPlace) {
    LOAD_BITS(asm, "ld.global");
  } else {
    LOAD_BITS(asm, "ld.global.nc");
  }
}

// These do not move across a barrier, so a batch of them is in flight before the first is used.
template <int kBytes>
DEVICE Bits<kBytes> load_stream(const void* address, bool wanted = true) {
  LOAD_BITS(asm volatile, "ld.global");
}

// For whole sectors that nobody will read again, which need not take up L1.
template <int kBytes>
DEVICE Bits<kBytes> load_once(const void* address, bool wanted) {
  LOAD_BITS(asm volatile, "ld.global.L1::no_allocate");
}

// Results are the first to leave L2, which keeps inputs and residuals there.
//
// The condition is part of the instruction. Around an `if`, the compiler would move the address
// arithmetic under the condition too, and repeat it for every store.
template <int kBytes>
DEVICE void store_if(bool wanted, void* address, const Bits<kBytes>& bits) {
  const int flag = wanted;
  if constexpr (kBytes == 1) {
    asm volatile(STORE_IF(".b8 [%1], %2")::"r"(flag), "l"(address), "r"(unsigned(bits.word[0])));
  } else if constexpr (kBytes == 2) {
    asm volatile(STORE_IF(".b16 [%1], %2")::"r"(flag), "l"(address), "h"(bits.word[0]));
  } else if constexpr (kBytes == 4) {
    asm volatile(STORE_IF(".b32 [%1], %2")::"r"(flag), "l"(address), "r"(bits.word[0]));
  } else if constexpr (kBytes == 8) {
    asm volatile(STORE_IF(".v2.b32 [%1], {%2, %3}")::"r"(flag), "l"(address), "r"(bits.word[0]),
                 "r"(bits.word[1]));
  } else {
#pragma unroll
    for (int i = 0; i < kBytes / 4; i += 4) {
      asm volatile(STORE_IF(".v4.b32 [%1], {%2, %3, %4, %5}")::"r"(flag),
                   "l"(static_cast<unsigned*>(address) + i), "r"(bits.word[i]),
                   "r"(bits.word[i + 1]), "r"(bits.word[i + 2]), "r"(bits.word[i + 3]));
    }
  }
}

#undef LOAD_IF
#undef LOAD_BITS
#undef STORE_IF

// As `store_if`, for 8 or 16 bytes that the next kernel reads, and that should stay in L2.
template <int kBytes>
DEVICE void store_to_keep_if(bool wanted, void* address, const Bits<kBytes>& bits) {
  if constexpr (kBytes == 8) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.v2.b32 [%1], {%2, %3}; "
        "}" ::"r"(int(wanted)),
        "l"(address), "r"(bits.word[0]), "r"(bits.word[1]));
  } else {
    static_assert(kBytes == 16);
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;"
        "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int(wanted)),
        "l"(address), "r"(bits.word[0]), "r"(bits.word[1]), "r"(bits.word[2]), "r"(bits.word[3]));
  }
}

// `count` times `stride` elements further on, in one instruction. From plain arithmetic, or from
// `mad.wide`, the compiler makes three to seven. The count's bytes must fit an int.
template <class T, class Stride>
DEVICE T* stepped(T* address, int count, Stride stride) {
  if constexpr (sizeof(Stride) == 4) {
    auto halves = bit_cast<Bits<8>>(address);
    asm("mad.lo.cc.u32 %0, %2, %3, %0; madc.hi.s32 %1, %2, %3, %1;"
        : "+r"(halves.word[0]), "+r"(halves.word[1])
        : "r"(stride), "r"(count * int(sizeof(T))));
    return bit_cast<T*>(halves);
  } else {
    return address + count * stride;
  }
}

DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Two words that another block of the running grid reads or writes. Each arrives whole.
DEVICE void publish_words(void* address, const unsigned long long* words) {
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(address), "l"(words[0]),
               "l"(words[1])
               : "memory");
}

DEVICE void poll_words(const void* address, unsigned long long* words) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(words[0]), "=l"(words[1])
               : "l"(address)
               : "memory");
}

}  // namespace ptx
