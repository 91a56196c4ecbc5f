// The main loop: a warpgroup sums one tile's products for 64 channels at up to kWidth positions.
#pragma once

#include "conv/tiled/cores.cuh"
#include "conv/tiled/ring.cuh"

template <class Config>
using Sums = float[Config::kWidth / 2];

// Which part of a tile a warpgroup computes.
struct Seat {
  int crew;
  int channel_block;
  int position_block;
};

template <class Config>
class Multiplier {
  using Core = typename Config::Core;
  using Loader = typename Config::Loader;
  using Input = typename Loader::InputLayout;
  using Steps = StepLayout<Config>;
  static constexpr int kCount = Config::kWidth / 2;
  static constexpr int kNoSlot = -1;
  // Weights that the engine copies are [tap][block][channel][chunk].
  static constexpr bool kWeightRows = Loader::WeightLayout::kSwizzled;
  static constexpr int kBlockBytes = kWeightBlockBytes * (kWeightRows ? Steps::kPerTap : 1);

 public:
  DEVICE Multiplier(const Args<Config>& args, const Seat& seat)
      : args(args), seat(seat), ring{args.shared}, turn_parity(seat.crew ^ 1) {
    if (seat.crew == 1) {
      skip_tile(first_tile(args));
    }
  }

  DEVICE void multiply_tile(int index, Sums<Config>& sums) {
    taps = taps_of(index);
    const int slabs = slabs_for(taps);
    window_index = 0;
    slabs_left_in_window = 0;
    resident = ptx::shared_address(args.shared.weights);
    if constexpr (Config::kCrews == 2) {
      ptx::barrier_wait(turn_barrier(seat.crew), turn_parity);
      turn_parity ^= 1;
    }
    if constexpr (Config::kFlushes || kHasShortPhases<Config>) {
      multiply_in_stretches(sums, slabs);
    } else {
      clear(sums);
      multiply_slabs(sums, slabs, true);
    }
    if constexpr (Config::kCrews == 2) {
      skip_tile(index + ptx::block_count());
    }
  }

 private:
  DEVICE Point taps_of(int index) const {
    return take_phase(args, index).taps;
  }

  DEVICE int slabs_for(Point own_taps) const {
    return args.windows.template count_for<Config>(args.geometry, own_taps) * own_slabs(args).count;
  }

  // One of the other crew's.
  DEVICE void skip_tile(int index) {
    const auto [laps, slots] = args.shared.slots.split(slabs_for(taps_of(index)));
    ring.advance(slots, laps);
  }

  static DEVICE void clear(Sums<Config>& sums) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = 0;
    }
  }

  // Tensor cores truncate as they accumulate, an error that grows with the number of terms. Long
  // sums therefore move into ordinary float32 sums every few slabs.
  DEVICE void multiply_in_stretches(Sums<Config>& sums, int slabs) {
    const int in_column = args.windows.template in_column<Config>(args.geometry, taps);
    const int first_tap_end = kHasShortPhases<Config> ? in_column * own_slabs(args).count : 0;
    clear(sums);
    for (int done = 0; done < slabs;) {
      const int left = (done < first_tap_end ? first_tap_end : slabs) - done;
      const int count = Config::kFlushes ? lesser(args.slabs_per_flush, left) : left;
      done += count;
      if constexpr (Config::kFlushes) {
        Sums<Config> recent;
        clear(recent);
        multiply_slabs(recent, count, done == slabs);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          sums[i] += recent[i];
        }
      } else {
        multiply_slabs(sums, count, done == slabs);
      }
      if constexpr (kHasShortPhases<Config>) {
        static_assert(8 % Config::kBundle == 0);
        const int phase = ptx::lane_index() / 4 % Config::kBundle;
        const bool starts_again = done == first_tap_end && phase >= Config::kLongPhases;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          sums[i] = starts_again ? 0 : sums[i];
        }
      }
    }
  }

  DEVICE void multiply_slabs(Sums<Config>& sums, int slabs, bool ends_tile) {
    Core::pin(sums);
    const int last = queue_by_width(sums, slabs);
    if (Config::kCrews == 2 && ends_tile) {
      arrive_as_warp(turn_barrier(seat.crew ^ 1));
    }
    Core::template wait<0>();
    Core::pin(sums);
    release_slot(args, last);
  }

  template <int kWidth = Config::kWidth>
  DEVICE int queue_by_width(Sums<Config>& sums, int slabs) {
    if constexpr (kWidth > Config::kLeastWidth) {
      if (args.tiling.width < kWidth) {
        return queue_by_width<kWidth - 32>(sums, slabs);
      }
    }
    return queue_slabs<kWidth>(sums, slabs);
  }

  // Returns the last slab's slot, whose products are still running.
  template <int kWidth>
  DEVICE int queue_slabs(Sums<Config>& sums, int slabs) {
    int previous = kNoSlot;
    do {
      if (slabs_left_in_window == 0) {
        window = args.windows.template at<Config>(window_index++, args.geometry, taps);
        slabs_left_in_window = own_slabs(args).count;
      }
      --slabs_left_in_window;
      ring.wait_until_filled();
      if constexpr (Loader::kWritesSlabs) {
        Core::accept_staged();
      }
      const unsigned slab = ptx::shared_address(ring.offset());
      const int step = kScopeOf<Config> == kWindows ? step_of(args) : kWidth;
      const unsigned input = slab + seat.position_block * step * Input::kRowStep * sizeof(Chunk);
      const unsigned weights =
          (Config::kResidentWeights ? resident : slab + Loader::slab_bytes(args)) +
          seat.channel_block * kBlockBytes;
      resident += args.windows.slab_bytes;
      multiply_by_size<kWidth>(typename Config::WindowSizes(), sums, in_chunks(weights),
                               in_chunks(input), previous);
      previous = ring.slot;
      ring.advance();
    } while (--slabs > 0);
    return previous;
  }

  template <int kWidth, class Size, class... Others>
  DEVICE void multiply_by_size(SizeList<Size, Others...>, Sums<Config>& sums, unsigned weights,
                               unsigned input, int previous) const {
    if constexpr (sizeof...(Others) > 0) {
      if (window.rows != Size::kRows || window.columns != Size::kColumns) {
        multiply_by_size<kWidth>(SizeList<Others...>(), sums, weights, input, previous);
        return;
      }
    }
    multiply_slab<kWidth, Size>(sums, weights, input, previous);
  }

  // Without a list of sizes, one tap's steps are unrolled. Such a kernel takes any window, and can
  // have several widths without taking long to compile.
  template <int kWidth>
  DEVICE void multiply_by_size(SizeList<>, Sums<Config>& sums, unsigned weights, unsigned input,
                               int previous) const {
    const int column_step = args.windows.width.shift * Input::kRowStep;
    const int row_step = args.windows.height.shift * Input::kRowStep;
    int column = 0;
#pragma unroll 1
    for (int tap = 0; tap < window.rows * window.columns; ++tap) {
      multiply_steps<kWidth, WindowSize<1, 1>, Config::Operands::kFormat, 0, Steps::kPerTap>(
          sums, weights, input + column * column_step);
      if (tap == 0) {
        release_when_done(previous);
      }
      weights += Steps::kPerTap * Steps::kBytes / 16;
      column = column + 1 == window.columns ? 0 : column + 1;
      input += column == 0 ? row_step : 0;
    }
  }

  // The previous slab is released once the first few products of this one are queued behind its
  // own: soon, and without letting the cores run dry.
  DEVICE void release_when_done(int previous) const {
    Core::template wait<1>();
    if (previous != kNoSlot) {
      release_slot(args, previous);
    }
  }

  template <int kWidth, class Size>
  DEVICE void multiply_slab(Sums<Config>& sums, unsigned weights, unsigned input,
                            int previous) const {
    constexpr int kSteps = (Size::kRows * Size::kColumns * Config::kSlabChunks + 1) / 2;
    constexpr int kLead = lesser(kSteps, 512 / kWidth);
    constexpr Format kFormat = Config::Operands::kFormat;
    multiply_steps<kWidth, Size, kFormat, 0, kLead>(sums, weights, input);
    release_when_done(previous);
    multiply_steps<kWidth, Size, kFormat, kLead, kSteps>(sums, weights, input);
    if constexpr (Config::Operands::kLimbs == 2) {
      multiply_steps<kWidth, Size, Format::kBfloat, 0, kSteps>(
          sums, weights + Steps::kLimbBytes / 16, input + Config::kSlabChunks * Input::kChunkStep);
    }
  }

  template <int kWidth, class Size, Format kFormat, int kFirst, int kEnd>
  DEVICE void multiply_steps(Sums<Config>& sums, unsigned weights, unsigned input) const {
    if constexpr (kFirst < kEnd) {
      Core::begin();
#pragma unroll
      for (int step = kFirst; step < kEnd; ++step) {
        Core::template multiply<kFormat, kWidth, Loader>(sums,
                                                         operands_of<Size>(step, weights, input));
      }
      Core::commit();
    }
  }

  template <class Size>
  DEVICE StepOperands operands_of(int step, unsigned weights, unsigned input) const {
    const auto shift = [&](int tap) {
      return tap / Size::kColumns * args.windows.height.shift +
             tap % Size::kColumns * args.windows.width.shift;
    };
    const int in_tap = kWeightRows ? step % Steps::kPerTap : 0;
    const unsigned own_weights = weights + (step - in_tap) * (Steps::kBytes / 16) + 2 * in_tap;
    if constexpr (Steps::kPairsTaps) {
      // An odd tap's partner has zero weights, but those would not mask a NaN in the input.
      const unsigned first = input + shift(2 * step);
      const bool paired = 2 * step + 1 < Size::kRows * Size::kColumns;
      const unsigned second =
          paired ? input + shift(2 * step + 1) : in_chunks(ptx::shared_address(args.shared.zeros));
      return {own_weights, first, second - first};
    } else {
      const int chunk = step % Steps::kPerTap * 2;
      const int row = shift(step / Steps::kPerTap);
      return {own_weights, input + chunk * Input::kChunkStep + row * Input::kRowStep,
              Input::kChunkStep};
    }
  }

  static DEVICE unsigned in_chunks(unsigned address) {
    return address / 16 % (1 << 14);
  }

  const Args<Config>& args;
  const Seat seat;
  RingCursor ring;
  unsigned turn_parity;
  Point taps;
  Window window = {};
  int window_index;
  int slabs_left_in_window;
  unsigned resident;
};
