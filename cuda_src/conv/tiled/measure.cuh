// The first steps of `post` and the norm after them, on the sums as the tensor cores leave them.
//
// In place, an activation has registers to spare for working on many values at once, and each
// thread holds only two channels, so their moments take almost no shuffles.
#pragma once

#include "common/mailbox.cuh"
#include "conv/tiled/multiply.cuh"

// The 16 channels at kWidth positions that one multiplying warp computes.
struct WarpShare {
  Index first_channel;
  Index channel_end;
  int first_position;  // Within the tile.
  Index part;          // Within the panel.

  // `half` is 0 or 1: which of a thread's two channels.
  DEVICE Index channel(int half) const {
    return first_channel + ptx::lane_index() / 4 + 8 * half;
  }

  DEVICE Index existing_channel(int half) const {
    return lesser(channel(half), channel_end - 1);
  }
};

// Which 16 channels of a block a warp has. With at most 32 in all, the first two warps of both
// warpgroups would finish them, on two of the four schedulers. So the weights are packed twice, and
// the second warpgroup starts from its third warp.
template <class Config>
DEVICE int channel_warp(int warp) {
  return (Config::kStaggers ? warp + warp / 8 * 2 : warp) % 4;
}

template <class Config>
DEVICE WarpShare share_of(const Args<Config>& args, const Tile& tile, const Seat& seat) {
  const Index group_start = tile.group * args.geometry.out_channels;
  const int in_tile =
      seat.channel_block * kBlockChannels + channel_warp<Config>(ptx::warp_index()) * 16;
  return {group_start + tile.channel + in_tile, group_start + args.geometry.out_channels,
          seat.position_block * step_of(args),
          Index(tile.part) * Config::kPositionBlocks + seat.position_block};
}

// Their operands are those of a thread's two channels.
template <class Chain>
class StepsOnSums {
 public:
  DEVICE explicit StepsOnSums(const Chain& steps) : steps(steps) {}

  template <class Config>
  DEVICE void fetch(const Args<Config>& args, const Tile& tile, const WarpShare& share) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Index channel = unbundled<Config>(args.geometry, share.existing_channel(half)).channel;
      steps.fetch({tile.panel, channel, 0}, of_half[half]);
    }
  }

  // They start from the sums as the type `Stored` holds them.
  template <class Stored, int kCount>
  DEVICE void apply(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = steps.results(rounded<Stored>(sums[i]), of_half[i / 2 % 2], 0).value[0];
    }
  }

 private:
  const Chain& steps;
  typename Chain::template Fetched<1> of_half[2];
};

template <class Config>
using EarlySteps = StepsOnSums<typename Config::Early>;

// Which of a thread's sums are not junk, at kPositions from the warp's `first`.
template <class Config, int kPositions = Config::kWidth>
class OutputBits {
 public:
  static constexpr int kWords = kPositions / 32;

  DEVICE OutputBits(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                    int first = 0) {
    const Point sizes = tile.phase.outputs;
    const Index columns = lesser(Index(args.tiling.strip_width.value), sizes.x - tile.column);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int start = first + 32 * word;
      const Coordinates at =
          coordinates_of(args, tile, share.first_position + start + ptx::lane_index());
      outputs[word] =
          ptx::lanes_where(start < width_of(args) && at.in_panel && at.point.x < columns &&
                           at.point.y < sizes.y && tile.phase.has<Config>({at.point.z, 0, 0}));
      if constexpr (Config::kBundle > 1) {
        const Index column = tile.column + at.point.x;
        const int phase = share.channel(0) % Config::kBundle;
        const unsigned starts = ptx::lanes_where(column == 0);
        const unsigned ends = ptx::lanes_where(column == sizes.x - 1);
        const Bundle bundle = args.bundle.of(tile.phase, args.geometry.width);
        outputs[word] &= ~(phase < bundle.first_phase ? starts : 0);
        outputs[word] &= ~(phase < bundle.phase_end ? 0 : ends);
      }
    }
  }

  DEVICE unsigned own_bits(int word) const {
    return outputs[word] >> ptx::lane_index() % 4 * 2;
  }

  static DEVICE int bit_of(int sum) {
    return sum % 16 / 4 * 8 + sum % 2;
  }

  DEVICE bool is_output(int sum) const {
    return own_bits(sum / 16) >> bit_of(sum) & 1;
  }

 private:
  unsigned outputs[kWords];  // A bit for each of the warp's positions.
};

// The moments of a thread's two channels, as distances from the mean of its first 16 values. That
// is near enough to lose two bits at most. It is itself summed as distances from one of the values,
// so constant data gives its own value exactly.
template <class Config>
class ThreadMoments {
  static constexpr int kWords = OutputBits<Config>::kWords;
  static constexpr int kLeadWords = 2;
  static constexpr unsigned kOwnBits = 0x03030303;

 public:
  DEVICE ThreadMoments(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                       const Sums<Config>& sums)
      : sums(sums), outputs(args, tile, share) {
    start_from_an_output();
    add_words<kLeadWords>();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      centres[half] += offset(half);
    }
    add_words<kWords>();
  }

  DEVICE void read(Moments (&of_half)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float spread = ptx::max_or_nan(squares[half] - offsets[half] * offset(half), 0.0f);
      of_half[half] = moments_about(count, centres[half], offset(half), spread);
    }
    if (of_half[0].fitting_unit() != 1 || of_half[1].fitting_unit() != 1) {
      merge_singly(of_half);
    }
  }

 private:
  // A second pass reads the values as they were stored. Rounding the sums in place would make the
  // assembler wait for each product.
  static DEVICE float measured(float sum) {
    return Config::kNormalizes || !Config::Aside::kEmpty ? sum : Config::Output::as_stored(sum);
  }

  // For squares that overflow. It loops over a copy in local memory, since a second unrolled pass
  // would take registers from the first.
  DEVICE void merge_singly(Moments (&of_half)[2]) const {
    float values[Config::kWidth / 2];
    unsigned words[kWords];
#pragma unroll
    for (int sum = 0; sum < Config::kWidth / 2; ++sum) {
      values[sum] = sums[sum];
      words[sum / 16] = outputs.own_bits(sum / 16);
    }
    Moments totals[2] = {};
#pragma unroll 1
    for (int sum = 0; sum < Config::kWidth / 2; ++sum) {
      if (words[sum / 16] >> outputs.bit_of(sum) & 1) {
        totals[sum / 2 % 2] = merge(totals[sum / 2 % 2], {1, measured(values[sum]), 0, 0});
      }
    }
    of_half[0] = totals[0];
    of_half[1] = totals[1];
  }

  DEVICE float offset(int half) const {
    return offsets[half] * ptx::reciprocal(float(greater(count, 1)));
  }

  template <int kTaken>
  DEVICE void add_words() {
    count = 0;
    offsets[0] = offsets[1] = squares[0] = squares[1] = 0;
#pragma unroll
    for (int word = 0; word < kTaken; ++word) {
      count += ptx::count_bits(outputs.own_bits(word) & kOwnBits);
      add(word);
    }
  }

  // The branch is kept for long stretches of junk. Code that only one block of a grid runs comes
  // from main memory, and that block then keeps all the others waiting.
  DEVICE void start_from_an_output() {
    centres[0] = centres[1] = 0;
    if (take_output<0, kLeadWords>() == 0 && own_outputs<kLeadWords, kWords>() != 0) {
      take_output<kLeadWords, kWords>();
    }
    centres[0] = measured(centres[0]);
    centres[1] = measured(centres[1]);
  }

  template <int kFirst, int kEnd>
  DEVICE unsigned take_output() {
#pragma unroll
    for (int sum = 16 * kFirst; sum < 16 * kEnd; ++sum) {
      centres[sum / 2 % 2] = outputs.is_output(sum) ? sums[sum] : centres[sum / 2 % 2];
    }
    return own_outputs<kFirst, kEnd>();
  }

  template <int kFirst, int kEnd>
  DEVICE unsigned own_outputs() const {
    unsigned any = 0;
#pragma unroll
    for (int word = kFirst; word < kEnd; ++word) {
      any |= outputs.own_bits(word) & kOwnBits;
    }
    return any;
  }

  DEVICE void add(int word) {
#pragma unroll
    for (int sum = 16 * word; sum < 16 * word + 16; ++sum) {
      const int half = sum / 2 % 2;
      ptx::add_with_square_if(outputs.is_output(sum), measured(sums[sum]) - centres[half],
                              offsets[half], squares[half]);
    }
  }

  const Sums<Config>& sums;
  const OutputBits<Config> outputs;
  int count;
  float centres[2];
  float offsets[2];
  float squares[2];
};

// Leaves the moments of the warp's channels in the partials, each phase of a bundle as a part.
template <class Config>
DEVICE void measure_sums(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                         const Sums<Config>& sums) {
  Moments of_half[2];
  ThreadMoments<Config>(args, tile, share, sums).read(of_half);

  // Of the four lanes that share two channels, two look after each.
  const int half = ptx::lane_index() / 2 % 2;
  const Moments given = half ? of_half[0] : of_half[1];
  const Moments parts[2] = {
      half ? of_half[1] : of_half[0],
      {ptx::shuffle_xor(given.count, 2), ptx::shuffle_xor(given.mean, 2),
       ptx::shuffle_xor(given.mean_rest, 2), ptx::shuffle_xor(given.squares, 2)}};
  const Moments moments = merge_lanes<2>(parts);
  if (ptx::lane_index() % 2 == 0 && share.channel(half) < share.channel_end) {
    const Index part = share.part * Config::kBundle + share.channel(half) % Config::kBundle;
    post_letter(&args.sink.partials.at(tile.panel, part, share.channel(half) / Config::kBundle),
                moments);
  }
}

// As `measure_sums`, for the totals that start a reduction over all positions.
template <class Config>
DEVICE void total_sums(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                       const Sums<Config>& sums) {
  constexpr Kind kKind = kKindOf<Config>;
  const OutputBits<Config> outputs(args, tile, share);
  Real totals[4] = {neutral<kKind>(), neutral<kKind>(), neutral<kKind>(), neutral<kKind>()};
#pragma unroll
  for (int sum = 0; sum < Config::kWidth / 2; ++sum) {
    if (outputs.is_output(sum)) {
      totals[sum % 4] = combined<kKind>(totals[sum % 4], Config::Output::as_stored(sums[sum]));
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Real total =
        total_of_lanes<kKind, 4>(combined<kKind>(totals[2 * half], totals[2 * half + 1]));
    const Index channel = share.channel(half);
    if (ptx::lane_index() % 4 == 0 && channel < share.channel_end) {
      const Index part = share.part * Config::kBundle + channel % Config::kBundle;
      args.sink.partials.total(tile.panel, part, channel / Config::kBundle) = total;
    }
  }
}

// Normalises without a second pass, where a whole sample fits in the sums of the running grid.
//
// Each channel's parts are merged by one of the warps that hold the channel, which answers each
// part in a second row of mailboxes: thousands of threads polling one shared answer would jam its
// L2 slice. Every warp then merges the totals of the groups that its channels belong to.
template <class Config>
DEVICE void normalize_sums(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                           Sums<Config>& sums) {
  const Partials& partials = args.sink.partials;
  const HeldNorm& norm = args.norm;
  const int parts = norm.parts.value;
  const Index candidate = share.first_channel + ptx::lane_index();
  const bool merges = ptx::lane_index() < 16 && candidate < share.channel_end &&
                      norm.parts.split(candidate * norm.spread).remainder == share.part;
  for (unsigned rest = ptx::lanes_where(merges); rest != 0; rest &= rest - 1) {
    const Index channel = share.first_channel + ptx::lowest_bit(rest);
    const Moments total =
        collect_moments<32, 9>(&partials.at(tile.panel, 0, channel), partials.channels, parts);
    for (int first = 0; first < parts; first += 32) {
      if (first + ptx::lane_index() < parts) {
        post_letter(&partials.at(tile.panel, parts + first + ptx::lane_index(), channel), total);
      }
    }
  }

  // Again two lanes look after each channel.
  const Site site = {0, share.existing_channel(ptx::lane_index() / 2 % 2), 0};
  const float weight = Config::NormWeight::load_one(norm.weight, site);
  const float bias = Config::NormBias::load_one(norm.bias, site);
  const Index group_start = site.channel - norm.group_channels.split(site.channel).remainder;
  const Moments group = collect_moments<2, 4>(
      &partials.at(tile.panel, parts + share.part, group_start), 1, norm.group_channels.value);
  if constexpr (Config::kLeavesTable) {
    const bool exists = share.channel(ptx::lane_index() / 2 % 2) < share.channel_end;
    if (share.part == 0 && ptx::lane_index() % 2 == 0 && exists) {
      norm.table[tile.panel * partials.channels + site.channel] = coefficients_of(group, norm.eps);
    }
  }
  const Coefficients own = coefficients_of(group, norm.eps, weight, bias);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int lane = ptx::lane_index() / 4 * 4 + 2 * half;
    const Coefficients coefficients = {ptx::shuffle(own.mean, lane), ptx::shuffle(own.scale, lane),
                                       ptx::shuffle(own.shift, lane), ptx::shuffle(own.unit, lane)};
#pragma unroll
    for (int i = 0; i < Config::kWidth / 4; ++i) {
      float& sum = sums[i / 2 * 4 + 2 * half + i % 2];
      sum = coefficients.normalize(sum);
    }
  }
}
