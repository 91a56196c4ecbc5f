// The loader for an x that needs no work on its way: one thread has the tensor copy engine fill the
// ring. The engine walks the axis of positions by itself, pads with zeros, and rounds to TF32.
//
// A slab is [position][chunk], swizzled. Two blocks whose tiles differ only in their channels may
// form a cluster, in which each loads half of every slab for both.
#pragma once

#include "conv/tiled/ring.cuh"
#include "ptx/tensor_copy.cuh"

// The pixel of an array that belongs to a position. After the panel it lies outside the array.
template <class Config>
DEVICE Pixel pixel_at(const Args<Config>& args, const Coordinates& at, Point point, Index channel) {
  const Index sample = at.in_panel ? at.sample : args.geometry.samples;
  return {int(channel), int(point.x), int(point.y), int(point.z), int(sample)};
}

DEVICE PixelShift pixel_shift(Point by) {
  using Short = unsigned short;
  return {Short(by.x), Short(by.y), Short(by.z)};
}

template <class Config>
class Copier {
  using Steps = StepLayout<Config>;
  static constexpr bool kMapsWeights = Config::LoaderSettings::kMapsWeights;
  static constexpr int kSlabChannels = Config::kSlabChunks * Config::Operands::kChannels;
  static constexpr int kRowBytes = Config::kSlabChunks * sizeof(Chunk);

 public:
  static constexpr int kArrivals = 1;
  static constexpr bool kWritesSlabs = false;
  static constexpr bool kServesPairs = !Config::kSplits;
  using InputLayout = RowLayout<Config::kSlabChunks>;
  using WeightLayout = Either<kMapsWeights, InputLayout, ChunkLayout<kBlockChannels>>;

  static DEVICE int slab_bytes(const Args<Config>& args) {
    return args.shared.slab_bytes;
  }

  static DEVICE void set_up(const Args<Config>& args) {
    if (ptx::thread_index() == 0) {
      ptx::prefetch_map(args.maps.input);
      if constexpr (kMapsWeights) {
        ptx::prefetch_map(args.maps.weights);
      }
    }
  }

  static DEVICE void fill(const Args<Config>&) {}

  static DEVICE bool takes_part() {
    return ptx::warp_index() == 0 && ptx::is_elected();
  }

  DEVICE explicit Copier(const Args<Config>& args) : args(args), ring{args.shared} {}

  DEVICE void load_tile(const Tile& tile) {
    const Geometry& geometry = args.geometry;
    const bool for_pair = is_paired(args);
    const int bytes = args.tiling.staged_positions * kRowBytes;
    const int skipped = for_pair ? ptx::rank_in_cluster() * (args.tiling.staged_positions / 2) : 0;
    const Coordinates at = coordinates_of(args, tile, skipped);
    const Pixel start =
        pixel_at(args, at, reach(geometry, at.point, {0, 0, 0}), tile.group * geometry.in_channels);
    const SlabRange slabs = own_slabs(args);
    resident = ptx::shared_address(args.shared.weights);
    const Point taps = tile.phase.taps;
    for (int index = 0; index < args.windows.template count_for<Config>(geometry, taps); ++index) {
      const Window window = args.windows.template at<Config>(index, geometry, taps);
      for (int slab = slabs.first; slab < slabs.first + slabs.count; ++slab) {
        const unsigned filled = filled_barrier(ring.slot);
        Pixel pixel = start;
        pixel.channel += slab * kSlabChannels;
        ring.wait_until_empty();
        ptx::barrier_expect(filled, bytes);
        ptx::load_pixels<Config::kRank>(ptx::shared_address(ring.offset() + skipped * kRowBytes),
                                        args.maps.input, pixel, shift_of(window, tile.phase),
                                        filled, for_pair);
        if (wants_weights) {
          request_weights(tile, window, index, slab);
        }
        ptx::barrier_arrive(filled);
        ring.advance();
      }
    }
    wants_weights = !Config::kResidentWeights;
  }

 private:
  DEVICE PixelShift shift_of(const Window& window, const Phase& phase) const {
    const Geometry& geometry = args.geometry;
    return pixel_shift({window.first_tap.z * geometry.depth.dilation + phase.skip.z,
                        window.first_tap.y * geometry.height.dilation + phase.skip.y,
                        window.first_tap.x * geometry.width.dilation + phase.skip.x});
  }

  // Resident weights arrive with the slabs of the block's first tile.
  DEVICE void request_weights(const Tile& tile, const Window& window, int window_index, int slab) {
    const unsigned filled = filled_barrier(ring.slot);
    const int bytes = Steps::count(window) * Steps::kBytes;
    const unsigned target =
        Config::kResidentWeights ? resident : ptx::shared_address(ring.offset() + slab_bytes(args));
    resident += args.windows.slab_bytes;
    if constexpr (kMapsWeights) {
      ptx::barrier_expect(filled, bytes);
      copy_taps(tile, window, slab, target, filled);
    } else {
      const long long start =
          Steps::slab_start(args.windows, tile.phase.taps, window, window_index, slab);
      ptx::copy_bulk_async(target, weights_of(args, tile.channel_tile) + start, bytes, filled);
    }
  }

  // Straight from the filter, as [tap][output channel][chunk].
  DEVICE void copy_taps(const Tile& tile, const Window& window, int slab, unsigned target,
                        unsigned filled) const {
    const int out = tile.group * args.geometry.out_channels + tile.channel;
    for (int row = 0; row < window.rows; ++row) {
      for (int column = 0; column < window.columns; ++column) {
        const Point tap = args.windows.tap_of(window, row, column);
        ptx::load_box(target, args.maps.weights,
                      {slab * kSlabChannels, int(tap.x), int(tap.y), int(tap.z), out}, filled);
        target += Steps::kPerTap * Steps::kBytes;
      }
    }
  }

  const Args<Config>& args;
  RingCursor ring;
  unsigned resident;
  bool wants_weights = Config::kPackRounds == 0;
};
