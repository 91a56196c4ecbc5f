// A weight's gradient on Hopper, for half types that have the channels last and need no work on
// their way. The tensor copy engine brings both factors, and wgmma reads them transposed.
//
// A panel is 64 channels of the dense factor, or of the shifted one at one tap. A slab is kDepth
// positions of each of a block's panels. The engine walks exactly the positions of the sum, so
// there are no junk terms. Junk channels reach only sums that nobody stores.
//
// Each warpgroup multiplies one dense panel by kPanels shifted ones. The last warp loads.
#include "conv/operands.cuh"
#include "grad/factors.cuh"
#include "grad/slots.cuh"
#include "ptx/tensor_copy.cuh"
#include "ptx/wgmma.cuh"

constexpr int kPanelChannels = 64;

template <class Config>
struct Args {
  TensorMap dense;
  TensorMap shifted;
  Geometry geometry;
  Partials partials;
  Slots slots;
  Numbering positions;  // Of one sample.
  Numbering filter;
  Divisor tap_panels;
  ARG int shifted_panels;  // Of a group, at all taps.
  // From a block's index to its tile and part.
  Divisor shifted_tiles;
  Divisor dense_tiles;
  Divisor groups;
  ARG int parts;
  ARG Index slabs;
  // A block's warpgroups, along the two factors.
  Divisor dense_warpgroups;
  ARG int shifted_warpgroups;
};

struct PanelTile {
  int dense_panel;
  int shifted_panel;
  int group;
  int part;
};

template <class Config>
DEVICE PanelTile own_tile(const Args<Config>& args) {
  const auto [rest, shifted_tile] = args.shifted_tiles.split(ptx::block_index());
  const auto [group_and_part, dense_tile] = args.dense_tiles.split(rest);
  const auto [part, group] = args.groups.split(group_and_part);
  return {dense_tile * int(args.dense_warpgroups.value),
          shifted_tile * args.shifted_warpgroups * Config::kPanels, group, part};
}

// Each lane has one panel of the slot, in which the dense ones come first.
template <class Config>
DEVICE void load_slabs(const Args<Config>& args, const PanelTile& tile) {
  constexpr int kPanelBytes = 2 * kPanelChannels * Config::kDepth;
  const Geometry& geometry = args.geometry;
  const int lane = ptx::lane_index();
  const int shifted_lane = lane - int(args.dense_warpgroups.value);
  const int dense_channel = (tile.dense_panel + lane) * kPanelChannels;
  const int panel = tile.shifted_panel + greater(shifted_lane, 0);
  const bool loads_dense = shifted_lane < 0 && dense_channel < args.partials.channels;
  const bool loads_shifted = shifted_lane >= 0 && panel < args.shifted_panels &&
                             shifted_lane < args.shifted_warpgroups * Config::kPanels;
  auto [tap_number, in_tap] = args.tap_panels.split(panel);
  const Point tap = args.filter.template take<Config::kRank>(tap_number);
  const PixelShift shift = {static_cast<unsigned short>(tap.x * geometry.width.dilation),
                            static_cast<unsigned short>(tap.y * geometry.height.dilation),
                            static_cast<unsigned short>(tap.z * geometry.depth.dilation)};
  const int channel = loads_dense ? tile.group * args.partials.channels + dense_channel
                                  : tile.group * geometry.in_channels + in_tap * kPanelChannels;
  const int bytes = kPanelBytes * ptx::count_bits(ptx::lanes_where(loads_dense || loads_shifted));

  SlotCursor cursor(args.slots);
  for (Index slab = tile.part; slab < args.slabs; slab += args.parts) {
    Index sample = slab * Config::kDepth;
    const Point point = args.positions.template take<Config::kRank>(sample);
    const auto pixel = [&](Point at) {
      return Pixel{channel, int(at.x), int(at.y), int(at.z), int(sample)};
    };
    const unsigned target = ptx::shared_address(cursor.offset() + lane * kPanelBytes);
    cursor.wait_until_empty();
    if (lane == 0) {
      ptx::barrier_expect(cursor.filled(), bytes);
    }
    ptx::sync_warp();
    if (loads_dense) {
      ptx::load_pixels<Config::kRank>(target, args.dense, pixel(point), {}, cursor.filled());
    }
    if (loads_shifted) {
      ptx::load_pixels<Config::kRank>(target, args.shifted, pixel(reach(geometry, point, {})),
                                      shift, cursor.filled());
    }
    cursor.pass_on(cursor.filled());
  }
}

// A warpgroup's totals of its dense panel, or of its shifted ones. A lane has two channels of each
// panel, and a warp every fourth position.
template <class Config>
class PanelTotals {
  static constexpr int kPanels = Config::kSumsDense ? 1 : Config::kPanels;
  static constexpr int kPositions = Config::kDepth / 4;
  static constexpr int kRowBytes = 2 * kPanelChannels;

 public:
  // The warpgroup is at `down` and `across` in the block's tile.
  DEVICE PanelTotals(const Args<Config>& args, const PanelTile& tile, int down, int across)
      : args(args), rota(rota_of(args, tile.dense_panel + down, across)) {
#pragma unroll
    for (int p = 0; Config::kSumsShifted && p < kPanels; ++p) {
      const int panel = tile.shifted_panel + across * kPanels + p;
      int tap = args.tap_panels.split(panel).quotient;
      if (panel < args.shifted_panels) {
        taps.set(p, args.geometry, args.filter.template take<Config::kRank>(tap));
      }
    }
  }

  DEVICE void add(Index slab, int first_panel) {
    if (!rota.takes_step()) {
      return;
    }
    if constexpr (Config::kSumsDense) {
      add_panel(first_panel, ~0u, totals[0]);
    } else {
      // Each lane finds the panels that count at one of the warp's positions.
      Index position = slab * Config::kDepth + ptx::lane_index() % kPositions * 4 + warp();
      const Point point = args.positions.template take<Config::kRank>(position);
      const unsigned panels = taps.at(args.geometry, point);
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        if (const unsigned counted = ptx::lanes_where(panels >> p & 1)) {
          add_panel(first_panel + p * Config::kDepth * kRowBytes, counted, totals[p]);
        }
      }
    }
  }

  // `tile` is the warpgroup's own. Each tap of each part has a rota.
  DEVICE void store(const PanelTile& tile) const {
    if constexpr (Config::kSumsDense) {
      store_panel(tile.part, tile.group, tile.dense_panel, args.partials.channels, totals[0]);
    } else {
      const int tap_count = args.tap_panels.split(args.shifted_panels).quotient;
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const auto [tap, in_tap] = args.tap_panels.split(tile.shifted_panel + p);
        if (tap < tap_count) {
          store_panel(tile.part * tap_count + tap, tile.group, in_tap, args.geometry.in_channels,
                      totals[p]);
        }
      }
    }
  }

 private:
  // Warpgroups that share a panel of one factor differ in those of the other.
  static DEVICE Rota rota_of(const Args<Config>& args, int dense_panel, int across) {
    if constexpr (Config::kSumsDense) {
      const int shifted_tile = args.shifted_tiles.split(ptx::block_index()).remainder;
      return Rota(shifted_tile * args.shifted_warpgroups + across,
                  args.shifted_tiles.value * args.shifted_warpgroups);
    } else {
      return Rota(dense_panel, args.dense_tiles.value * args.dense_warpgroups.value);
    }
  }

  static DEVICE int warp() {
    return ptx::warp_index() % 4;
  }

  // `counted` has a bit for each of the warp's positions.
  static DEVICE void add_panel(int panel, unsigned counted, Real (&total)[2]) {
    Real recent[2] = {};
#pragma unroll
    for (int i = 0; i < kPositions; ++i) {
      // The swizzle repeats after eight positions.
      const int own = swizzled((i % 2 * 4 + warp()) * kRowBytes + 4 * ptx::lane_index(), kRowBytes);
      const Bits<4> pair = shared_at<Bits<4>>(panel + own + i / 2 * 8 * kRowBytes);
      Real run[2];
      if constexpr (Config::Operands::kFormat == Format::kHalf) {
        unpack_factors<Half>(pair, run);
      } else {
        unpack_factors<Bfloat>(pair, run);
      }
      if (counted >> i & 1) {
        recent[0] += run[0];
        recent[1] += run[1];
      }
    }
    total[0] += recent[0];
    total[1] += recent[1];
  }

  DEVICE void store_panel(int own_rota, int group, int panel, Index channels,
                          const Real (&total)[2]) const {
    float* row = args.partials.totals_row(rota.row(own_rota, warp(), 4), group, channels);
    const Index channel = panel * kPanelChannels + 2 * ptx::lane_index();
    if (channel < channels) {
      row[channel] = total[0];
      row[channel + 1] = total[1];
    }
  }

  const Args<Config>& args;
  Rota rota;
  CountedTaps<Config::kRank> taps;
  Real totals[kPanels][2] = {};
};

// The panels count from the start of a slot.
template <class Config, int kCount>
DEVICE void multiply_slabs(const Args<Config>& args, int part, int dense_panel, int shifted_panel,
                           float (&sums)[kCount], PanelTotals<Config>& totals) {
  // Descriptors count 16 bytes.
  constexpr int kPosition = 2 * kPanelChannels / 16;
  constexpr int kPanel = Config::kDepth * kPosition;
  SlotCursor cursor(args.slots);
  SlotCursor previous(args.slots);
  ptx::pin_registers(sums);
  // Every part has a slab. A loop that could be skipped would make the products synchronous.
  Index slab = part;
  do {
    const unsigned start = ptx::shared_address(cursor.offset()) / 16;
    cursor.wait_until_filled();
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < Config::kDepth; k += 16) {
      ptx::wgmma_transposed<Config::Operands::kFormat>(
          sums, ptx::transposed_descriptor(start + dense_panel * kPanel + k * kPosition, kPanel),
          ptx::transposed_descriptor(start + shifted_panel * kPanel + k * kPosition, kPanel));
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (slab != part) {
      previous.pass_on(previous.emptied());
    }
    if constexpr (kSumsForBias<Config>) {
      const int summed = Config::kSumsDense ? dense_panel : shifted_panel;
      totals.add(slab, cursor.offset() + 16 * summed * kPanel);
    }
    cursor.advance();
    slab += args.parts;
  } while (slab < args.slabs);
  ptx::wgmma_wait<0>();
  ptx::pin_registers(sums);
}

// Neighbouring lanes swap halves, which gives each four channels of one row.
template <class Config, int kCount>
DEVICE void store_sums(const Args<Config>& args, const PanelTile& tile,
                       const float (&sums)[kCount]) {
  const Partials& partials = args.partials;
  const int lane = ptx::lane_index();
  const bool odd = lane % 2;
  const Index row = tile.dense_panel * kPanelChannels + ptx::warp_index() % 4 * 16 + lane / 4;
  float* filter = partials.filters(tile.part, tile.group) + 1ll * row * partials.filter;
#pragma unroll
  for (int p = 0; p < Config::kPanels; ++p) {
    const auto [tap, in_tap] = args.tap_panels.split(tile.shifted_panel + p);
    const Index channel = in_tap * kPanelChannels + odd * 8 + lane % 4 / 2 * 4;
    const Index room = tile.shifted_panel + p < args.shifted_panels ? partials.tap - channel : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int down = i / 4 * 8;
      const int along = i % 4 * 16;
      const float* own = &sums[32 * p + along / 2 + down / 4];
      const float first = ptx::shuffle_xor(odd ? own[0] : own[4], 1);
      const float second = ptx::shuffle_xor(odd ? own[1] : own[5], 1);
      const Pack<float, 4> run = {{odd ? first : own[0], odd ? second : own[1],
                                   odd ? own[4] : first, odd ? own[5] : second}};
      float* target = ptx::stepped(filter + (tap * partials.tap + channel), down, partials.filter);
      ptx::store_to_keep_if(row + down < partials.channels && along < room, target + along,
                            bit_cast<Bits<16>>(run));
    }
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const int dense_warpgroups = args.dense_warpgroups.value;
  const int consumer_warps = 4 * dense_warpgroups * args.shifted_warpgroups;
  args.slots.set_up(1, consumer_warps);
  if (ptx::thread_index() == 0) {
    ptx::prefetch_map(args.dense);
    ptx::prefetch_map(args.shifted);
  }
  ptx::fence_async_proxy();
  ptx::sync_block();
  PanelTile tile = own_tile(args);
  if (Config::kStartsEarly && !ptx::take_turn()) {
    return;
  }
  if (ptx::warp_index() == consumer_warps) {
    load_slabs(args, tile);
    return;
  }
  const auto [across, down] = args.dense_warpgroups.split(ptx::warp_index() / 4);
  float sums[32 * Config::kPanels] = {};
  PanelTotals<Config> totals(args, tile, down, across);
  multiply_slabs(args, tile.part, down, dense_warpgroups + across * Config::kPanels, sums, totals);
  tile.dense_panel += down;
  tile.shifted_panel += across * Config::kPanels;
  store_sums(args, tile, sums);
  if constexpr (kSumsForBias<Config>) {
    totals.store(tile);
  }
}
