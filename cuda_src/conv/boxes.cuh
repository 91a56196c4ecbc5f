// The sliding kernel's input and output boxes, and their way between global and shared memory.
#pragma once

#include "conv/shrink.cuh"

struct alignas(16) Quad {
  Real value[4];
};

// Values in shared memory, as [channel][plane][row][column]. Offsets and pitches count elements,
// and are multiples of four.
struct Box {
  ARG int start;
  ARG int channel_pitch;
  ARG int plane_pitch;
  Divisor row_pitch;
  Divisor planes;
  Divisor stretches;  // Of a plane; a warp moves one at a time.

  DEVICE int offset(int channel, int plane, int position) const {
    return start + channel * channel_pitch + plane * plane_pitch + position;
  }
};

// Where a block's box lies in its array.
struct Region {
  Index sample;
  Index first_channel;
  int channels;
  Point origin;
  Phase phase;
};

// A thread's share of one move: kPositions runs in each of kLines lines, where a line is a plane of
// a channel. A position's arithmetic then serves all lines, and a line's all positions.
//
// A run is kColumns columns. In a channels-last array it is kChannels channels instead, and kAcross
// neighbouring lanes take neighbouring runs of them.
template <int kAcrossCount, int kChannelCount, int kColumnCount, int kLineCount, int kPositionCount>
struct Move {
  static constexpr int kAcross = kAcrossCount;
  static constexpr int kChannels = kChannelCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kRun = kChannels * kColumns;
  static constexpr int kLines = kLineCount;
  static constexpr int kPositions = kPositionCount;
  using Columns = Bits<kColumns * sizeof(Real)>;

  struct Line {
    int channel;
    int plane;
  };

  const Box& box;
  int batch;
  int stretch;

  static DEVICE int count(const Box& box, int channels) {
    const int runs = (channels + kAcross * kChannels - 1) / (kAcross * kChannels);
    return (runs * int(box.planes.value) + kLines - 1) / kLines * int(box.stretches.value);
  }

  static DEVICE Move at(const Box& box, int index) {
    const auto [batch, stretch] = box.stretches.split(index);
    return {box, batch, stretch};
  }

  DEVICE int position(int p) const {
    return ((stretch * kPositions + p) * (32 / kAcross) + ptx::lane_index() / kAcross) * kColumns;
  }

  DEVICE bool has(int p) const {
    return position(p) < box.plane_pitch;
  }

  DEVICE Line line(int l) const {
    const auto [run, plane] = box.planes.split(batch * kLines + l);
    return {(run * kAcross + ptx::lane_index() % kAcross) * kChannels, plane};
  }

  DEVICE void write(Line line, int p, const Pack<Real, kColumns> (&run)[kChannels]) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      columns(line, c, position(p)) = bit_cast<Columns>(run[c]);
    }
  }

  DEVICE void read(Line line, int p, Real (&run)[kRun]) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      unpack<Real>(Columns(columns(line, c, has(p) ? position(p) : 0)),
                   reinterpret_cast<Real(&)[kColumns]>(run[c]));
    }
  }

 private:
  DEVICE Columns& columns(Line line, int c, int position) const {
    return shared_at<Columns>(box.offset(line.channel + c, line.plane, position) * sizeof(Real));
  }
};

template <class Config>
struct WithinPlane {
  static constexpr int kRank = lesser(Config::kRank, 2);
  static constexpr Padding kPadding = Config::kPadding;
};

// Applies `pre`, and after it the padding. All the move's loads go out before any is used.
template <class Config, class Loads>
DEVICE void load_box(const Loads& move, const Geometry& geometry, const Source& x,
                     const typename Config::Pre& pre, const Region& region) {
  using Input = typename Config::Input;
  constexpr int kRun = Loads::kRun;
  InputPlace places[Loads::kPositions];
#pragma unroll
  for (int p = 0; p < Loads::kPositions; ++p) {
    const auto [row, column] = move.box.row_pitch.split(move.position(p));
    places[p] = locate_input<WithinPlane<Config>>(
        geometry, {0, region.origin.y + row, region.origin.x + column});
    places[p].inside &= move.has(p);
  }

  Bits<kRun * sizeof(Input)> raw[Loads::kLines][Loads::kPositions];
  Site lines[Loads::kLines];
#pragma unroll
  for (int l = 0; l < Loads::kLines; ++l) {
    const auto [channel, plane] = move.line(l);
    Index z = Config::kRank == 3 ? region.origin.z + plane : 0;
    const bool inside = Config::kRank < 3 || fold<Config::kPadding>(z, geometry.depth.input_size);
    lines[l] = {region.sample,
                region.first_channel + lesser(channel, region.channels - Loads::kChannels),
                z * geometry.height.input_size * geometry.width.input_size, inside};
    const Index start = region.sample * x.sample_stride + lines[l].channel * x.channel_stride +
                        z * geometry.depth.input_stride;
#pragma unroll
    for (int p = 0; p < Loads::kPositions; ++p) {
      const Input* source = static_cast<const Input*>(x.data) + (start + places[p].offset);
      raw[l][p] = ptx::load_stream<sizeof(raw[l][p])>(source, inside && places[p].inside);
    }
  }

#pragma unroll
  for (int l = 0; l < Loads::kLines; ++l) {
#pragma unroll
    for (int p = 0; p < Loads::kPositions; ++p) {
      const Site site = {region.sample, lines[l].channel, lines[l].inner + places[p].inner,
                         lines[l].wanted && places[p].inside};
      Real run[kRun];
      unpack<Input>(raw[l][p], run);
      pre.apply(site, run);
      Pack<Real, Loads::kColumns> padded[Loads::kChannels];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        padded[i / Loads::kColumns].element[i % Loads::kColumns] =
            Config::Pre::kEmpty || site.wanted ? run[i] : 0;
      }
      if (move.line(l).channel < region.channels && move.has(p)) {
        move.write(move.line(l), p, padded);
      }
    }
  }
}

// Each stretch of each plane is one part of the moments, totals or sums, numbered from
// `first_part`.
template <class Config, class Stores>
DEVICE void store_box(const Stores& move, const Geometry& geometry, const Sink<Config>& sink,
                      const Region& region, Index first_part) {
  using Output = typename Config::Output;
  constexpr int kColumns = Stores::kColumns;
  constexpr int kPositions = Stores::kPositions;
  Index inners[kPositions];
  bool in_plane[kPositions];
#pragma unroll
  for (int p = 0; p < kPositions; ++p) {
    const auto [row, column] = move.box.row_pitch.split(move.position(p));
    const Point point = {0, region.origin.y + row, region.origin.x + column};
    inners[p] = output_inner(geometry, point, region.phase);
    in_plane[p] =
        move.has(p) && point.y < region.phase.outputs.y && point.x < region.phase.outputs.x;
  }

#pragma unroll
  for (int l = 0; l < Stores::kLines; ++l) {
    auto line = move.line(l);
    const bool exists = line.channel < region.channels;
    line.channel = exists ? line.channel : 0;
    const Index channel = region.first_channel + line.channel;
    const Index z = Config::kRank == 3 ? region.origin.z + line.plane : 0;
    Real stored[Stores::kChannels][kPositions * kColumns];
    bool valid[kPositions * kColumns];
    TermSums<Stores::kChannels> terms;
#pragma unroll
    for (int p = 0; p < kPositions; ++p) {
      const Site site = {region.sample, channel, inners[p] + z * geometry.depth.output_step,
                         in_plane[p] && exists && z < region.phase.outputs.z};
      Real run[Stores::kRun];
      move.read(line, p, run);
      typename Config::Post::template Fetched<Stores::kRun> fetched;
      sink.post.fetch(site, fetched);
#pragma unroll
      for (int i = 0; i < Stores::kRun; ++i) {
        const auto results = sink.post.results(run[i], fetched, i);
        run[i] = results.value[0];
        if constexpr (Config::kSums) {
          terms.add(i / kColumns, results, site.wanted);
        }
      }
      if constexpr (kKeepsResult<Config>) {
        Output::store_if(site.wanted, sink.out, Output::address(sink.out, site), run);
      }
#pragma unroll
      for (Real& value : run) {
        value = Output::as_stored(value);
      }
      sink.aside.apply(site, run);
#pragma unroll
      for (int i = 0; i < Stores::kRun; ++i) {
        stored[i / kColumns][p * kColumns + i % kColumns] = run[i];
        valid[p * kColumns + i % kColumns] = site.wanted;
      }
    }
    const Index part = first_part + line.plane * int(move.box.stretches.value) + move.stretch;
    if constexpr (kScopeOf<Config> == kAllPositions) {
#pragma unroll
      for (int c = 0; c < Stores::kChannels; ++c) {
        const Real own = total_of<kKindOf<Config>, kPositions * kColumns>(
            [&](int i) { return stored[c][i]; }, [&](int i) { return valid[i]; });
        const Real total =
            total_of_lanes<kKindOf<Config>, 32 / Stores::kAcross, Stores::kAcross>(own);
        if (ptx::lane_index() < Stores::kAcross && exists) {
          sink.partials.total(region.sample, part, channel + c) = total;
        }
      }
    }
    if constexpr (Config::kSums) {
      terms.template leave<32 / Stores::kAcross, Stores::kAcross>(
          sink.partials, region.sample, part, channel, exists ? channel + Stores::kChannels : 0);
    }
    if constexpr (Config::kMeasures) {
      using Lanes = LaneGroup<32 / Stores::kAcross, Stores::kAcross, Stores::kChannels>;
      const Moments moments = Lanes::moments_of_any(stored, valid);
      if (Lanes::leads() && exists) {
        sink.partials.at(region.sample, part, channel + Lanes::own_set()) = moments;
      }
    }
  }
}
