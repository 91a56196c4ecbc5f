// How an operand of the tensor cores lies in shared memory. Its rows are positions of the input, or
// output channels of the weights. Distances count chunks.
#pragma once

// [chunk][row]
template <int kPitch>
struct ChunkLayout {
  static constexpr int kRowStep = 1;
  static constexpr int kChunkStep = kPitch;
  static constexpr bool kSwizzled = false;
};

// [row][chunk], as the tensor copy engine leaves it.
template <int kChunks>
struct RowLayout {
  static constexpr int kRowStep = kChunks;
  static constexpr int kChunkStep = 1;
  static constexpr bool kSwizzled = true;
};

template <bool kFirst, class First, class Second>
struct Chosen {
  using Type = First;
};

template <class First, class Second>
struct Chosen<false, First, Second> {
  using Type = Second;
};

template <bool kFirst, class First, class Second>
using Either = typename Chosen<kFirst, First, Second>::Type;
