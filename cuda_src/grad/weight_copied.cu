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

// A thread sums eight channels of a dense panel, at every 16th position.
template <class Config>
class PanelSums {
 public:
  DEVICE PanelSums(const Args<Config>& args, int across)
      : rota(args.shifted_tiles.split(ptx::block_index()).remainder * args.shifted_warpgroups +
                 across,
             args.shifted_tiles.value * args.shifted_warpgroups) {}

  DEVICE void add(int panel) {
    if (!rota.takes_step()) {
      return;
    }
    const int own = panel + swizzled(ptx::thread_index() % 128 * sizeof(Chunk), 2 * kPanelChannels);
#pragma unroll
    for (int position = 0; position < Config::kDepth; position += 16) {
      Real run[8];
      unpack_factors<typename Config::Element>(
          shared_at<Chunk>(own + position * 2 * kPanelChannels), run);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        totals[i] += run[i];
      }
    }
  }

  DEVICE void store(const Partials& partials, const PanelTile& tile) {
    const int lane = ptx::lane_index();
    const Index first = tile.dense_panel * kPanelChannels + 8 * lane;
    float* row = partials.dense_row(rota.row(tile.part, ptx::warp_index() % 4, 4), tile.group);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      totals[i] += ptx::shuffle_xor(totals[i], 8);
      totals[i] += ptx::shuffle_xor(totals[i], 16);
      if (lane < 8 && first < partials.channels) {
        row[first + i] = totals[i];
      }
    }
  }

 private:
  Rota rota;
  Real totals[8] = {};
};

// The panels count from the start of a slot.
template <class Config, int kCount>
DEVICE void multiply_slabs(const Args<Config>& args, int part, int dense_panel, int shifted_panel,
                           float (&sums)[kCount], PanelSums<Config>& dense_sums) {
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
    if constexpr (Config::kSumsDense) {
      dense_sums.add(cursor.offset() + 16 * dense_panel * kPanel);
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
  PanelSums<Config> dense_sums(args, across);
  multiply_slabs(args, tile.part, down, dense_warpgroups + across * Config::kPanels, sums,
                 dense_sums);
  tile.dense_panel += down;
  tile.shifted_panel += across * Config::kPanels;
  store_sums(args, tile, sums);
  if constexpr (Config::kSumsDense) {
    dense_sums.store(args.partials, tile);
  }
}
