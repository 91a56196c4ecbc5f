// A multiplying warpgroup: sums one tile's products for 64 channels at kWidth positions.
#pragma once

#include "conv/cores.cuh"
#include "conv/ring.cuh"

template <class Config>
using Sums = float[Config::kWidth / 2];

// Which part of a tile a warpgroup computes.
struct Seat {
  int team;
  int channel_block;
  int position_block;
};

// Walks a window's taps, row by row, as byte shifts in the staged input.
class TapWalk {
 public:
  DEVICE TapWalk(const Windows& windows, const Window& window)
      : columns(window.columns),
        column_step(windows.width.shift * sizeof(Chunk)),
        row_step(windows.height.shift * sizeof(Chunk) - (columns - 1) * column_step) {}

  DEVICE int next() {
    const int current = shift;
    const bool row_ends = ++column == columns;
    shift += row_ends ? row_step : column_step;
    column = row_ends ? 0 : column;
    return current;
  }

 private:
  int columns;
  int column_step;
  int row_step;
  int column = 0;
  int shift = 0;
};

template <class Config>
class Multiplier {
  using Core = typename Config::Core;
  using Slab = SlabLayout<Config>;
  using Steps = StepLayout<Config>;
  static constexpr int kCount = Config::kWidth / 2;
  static constexpr int kNoSlot = -1;

 public:
  DEVICE Multiplier(const Args<Config>& args, const Seat& seat)
      : args(args), seat(seat), ring{args.shared, seat.team} {
    if constexpr (Config::kTeams == 2) {
      other_teams_slabs = args.windows.count * args.windows.slabs % args.shared.slots;
      ring.skip(seat.team * other_teams_slabs);
    }
  }

  // Tensor cores truncate as they accumulate, an error that grows with the number of terms. Long
  // sums therefore move into ordinary float32 sums every few slabs.
  DEVICE void multiply_tile(Sums<Config>& sums) {
    const int slabs = args.windows.count * args.windows.slabs;
    window_index = 0;
    slabs_left_in_window = 0;
    resident = ptx::shared_address(args.shared.weights);
    if constexpr (Config::kFlushes) {
      clear(sums);
      for (int done = 0; done < slabs; done += args.slabs_per_flush) {
        Sums<Config> recent;
        multiply_slabs(recent, lesser(args.slabs_per_flush, slabs - done));
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          sums[i] += recent[i];
        }
      }
    } else {
      multiply_slabs(sums, slabs);
    }
    ring.skip(other_teams_slabs);
  }

 private:
  static DEVICE void clear(Sums<Config>& sums) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = 0;
    }
  }

  // A slab is released only after the next one's products are queued, so the cores never run dry.
  DEVICE void multiply_slabs(Sums<Config>& sums, int slabs) {
    clear(sums);
    Core::pin(sums);
    int previous = kNoSlot;
    do {
      if (slabs_left_in_window == 0) {
        window = args.windows.at(window_index++, args.geometry);
        slabs_left_in_window = args.windows.slabs;
      }
      --slabs_left_in_window;
      const int slot = ring.take();
      const unsigned slab = ring.address(slot);
      const unsigned input = slab + seat.position_block * Config::kWidth * sizeof(Chunk);
      const unsigned weights = (Config::kResidentWeights ? resident : slab + Slab::kBytes) +
                               seat.channel_block * kWeightBlockBytes;
      resident += args.windows.slab_bytes;

      multiply_plane<Config::Operands::kFormat>(sums, weights, input);
      if constexpr (Config::Operands::kPlanes == 2) {
        multiply_plane<Format::kBfloat>(sums, weights + Steps::kPlaneBytes,
                                        input + Slab::kPlaneBytes);
      }
      Core::commit();
      Core::template wait<1>();
      if (previous != kNoSlot) {
        ring.release(previous);
      }
      previous = slot;
    } while (--slabs > 0);
    Core::template wait<0>();
    Core::pin(sums);
    ring.release(previous);
  }

  template <Format kFormat>
  DEVICE void multiply_plane(Sums<Config>& sums, unsigned weights, unsigned input) const {
    TapWalk walk(args.windows, window);
    int taps = window.rows * window.columns;
#pragma unroll 1
    do {
      const unsigned shifted = input + walk.next();
      Core::begin();
      if constexpr (Steps::kPairsTaps) {
        // The odd tap's partner has zero weights, but those would not mask a NaN in the input.
        const unsigned partner =
            taps > 1 ? input + walk.next() : ptx::shared_address(args.shared.zeros);
        Core::template multiply<kFormat>(sums, {weights, shifted, partner - shifted});
        taps -= 2;
      } else {
#pragma unroll
        for (int k = 0; k < Steps::kPerTap; ++k) {
          Core::template multiply<kFormat>(
              sums, {weights + k * Steps::kBytes, shifted + 2 * k * Slab::kChunkBytes,
                     Slab::kChunkBytes});
        }
        taps -= 1;
      }
      weights += Steps::kPerTap * Steps::kBytes;
    } while (taps > 0);
  }

  const Args<Config>& args;
  const Seat seat;
  RingReader ring;
  int other_teams_slabs = 0;
  Window window = {};
  int window_index;
  int slabs_left_in_window;
  unsigned resident;
};
