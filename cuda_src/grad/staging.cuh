// Staging a box of one factor of a weight's gradient in shared memory, as [limb][chunk][position].
//
// A chunk is four channels. In half types each word holds the same element of two samples, so that
// a tap's shift never splits a word.
#pragma once

#include "conv/operands.cuh"
#include "grad/box_totals.cuh"

// A warp takes 32 positions of kBatch chunks at a time. Channels past the end repeat the last ones.
// With kSums, each 32 positions have a row of the totals.
template <class Config, Side kSide, int kBatch, bool kSums, class Factor>
DEVICE void stage_box(const Factor& factor, const Box& box, const Corner& corner, int first_item,
                      const BoxTotals<Config>& totals) {
  using Operands = typename Config::Operands;
  constexpr int kSamples = Operands::kChannels / 4;
  constexpr int kRun = Factor::kRun;
  const int items = box.rounds.value * (box.chunks / kBatch);
  for (int item = first_item; item < items; item += Config::kThreads / 32) {
    const auto [batch, round] = box.rounds.split(item);
    const int position = 32 * round + ptx::lane_index();
    int in_box = position;
    const InputPlace place = box.locate(factor, corner, in_box);

    Index samples[kSamples];
    InputPlace places[kSamples];
#pragma unroll
    for (int s = 0; s < kSamples; ++s) {
      const Index sample = corner.sample + in_box * kSamples + s;
      samples[s] = lesser(sample, corner.sample_end - 1);
      places[s] = {place.inside && sample < corner.sample_end, place.offset, place.inner};
    }
    const auto channel = [&, batch = batch](int chunk, int first) {
      return lesser(corner.channel + (batch * kBatch + chunk) * 4 + first,
                    corner.channel_end - kRun);
    };

    typename Factor::Raw raw[kBatch][4 / kRun][kSamples];
#pragma unroll
    for (int i = 0; i < kBatch * 4 * kSamples; i += kRun * kSamples) {
      const int chunk = i / (4 * kSamples);
      const int first = i / kSamples % 4;
#pragma unroll
      for (int s = 0; s < kSamples; ++s) {
        raw[chunk][first / kRun][s] = factor.load(samples[s], channel(chunk, first), places[s]);
      }
    }
    const bool counts = kSums && totals.counts(position);
    Real terms[kBatch][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kBatch; ++chunk) {
      float values[Operands::kChannels];
#pragma unroll
      for (int first = 0; first < 4; first += kRun) {
#pragma unroll
        for (int s = 0; s < kSamples; ++s) {
          float run[kRun];
          factor.finish(raw[chunk][first / kRun][s], samples[s], channel(chunk, first), places[s],
                        run);
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            values[(first + i) * kSamples + s] = run[i];
            terms[chunk][first + i] += counts ? run[i] : 0;
          }
        }
      }
      Chunk limbs[Operands::kLimbs];
      Operands::template encode<kSide>(values, limbs);
      // Surplus lanes write the spare position that ends each chunk.
      const int target = box.start + (batch * kBatch + chunk) * box.chunk_pitch +
                         lesser(position, box.positions) * int(sizeof(Chunk));
#pragma unroll
      for (int limb = 0; limb < Operands::kLimbs; ++limb) {
        shared_at<Chunk>(target + limb * box.limb_pitch) = limbs[limb];
      }
    }
    if (kSums && totals.takes_box() && ptx::lanes_where(counts)) {
      totals.template add<32, 1>(round, batch * kBatch, terms);
    }
  }
}
