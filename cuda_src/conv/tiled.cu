// Convolution on tensor cores. The input is staged once in shared memory, and each filter tap is
// only a shifted address into it.
//
// Blocks are persistent. One warpgroup loads slabs into a ring; two multiply them and store. The
// two take tiles in turn (kCrews), or halve each tile's channels (kChannelBlocks) or its positions
// (kPositionBlocks).
//
// Three parts can each be replaced alone: the Loader (stage.cuh or copy.cuh), the Core that the
// main loop multiplies on (cores.cuh), and the Epilogue (store.cuh, buffers.cuh or pool.cuh).
#include "conv/tiled/buffers.cuh"
#include "conv/tiled/copy.cuh"
#include "conv/tiled/merge.cuh"
#include "conv/tiled/pool.cuh"
#include "conv/tiled/stage.cuh"

// The grid is a multiple of the number of channel tiles, so a block never meets another one.
template <class Config>
DEVICE void pack_resident_weights(const Args<Config>& args) {
  const int channel_tile = tile_at(args, ptx::block_index()).channel_tile;
  const Index first_slab = Index(channel_tile) * args.windows.count * args.windows.slabs;
#pragma unroll
  for (int round = 0; round < Config::kPackRounds; ++round) {
    const Index index = round * Config::kThreads + ptx::thread_index();
    pack_chunk<Config>(args.packing, args.geometry, args.phases, args.windows, first_slab, index,
                       &shared_at<char>(args.shared.weights));
  }
}

// A kernel that starts early gets this far while the one before it ends.
template <class Config>
DEVICE void set_up_barriers(const Args<Config>& args) {
  init_ring_barriers(args);
  Config::Loader::set_up(args);
  Config::Epilogue::set_up(args);
  if (is_in_cluster(args)) {
    ptx::meet_cluster();
  }
}

template <class Config>
DEVICE void fill_shared_memory(const Args<Config>& args) {
  if constexpr (Config::kPackRounds > 0) {
    pack_resident_weights(args);
  }
  Config::Loader::fill(args);
  Config::Core::accept_staged();
  ptx::sync_block();
}

template <class Config>
DEVICE void load_tiles(const Args<Config>& args) {
  if (Config::Loader::takes_part()) {
    typename Config::Loader loader(args);
    for (int index = first_tile(args); index < args.tiling.count; index += ptx::block_count()) {
      loader.load_tile(tile_at(args, index));
    }
  }
  if (is_in_cluster(args)) {
    ptx::sync_warp();
    ptx::meet_cluster();
  }
}

template <class Config>
DEVICE void clear_empty_phases(const Args<Config>& args, const WarpShare& share,
                               Sums<Config>& sums) {
#pragma unroll
  for (int i = 0; i < Config::kWidth / 2; ++i) {
    const int phase = unbundled<Config>(args.geometry, share.channel(i / 2 % 2)).phase;
    sums[i] = is_empty_phase<Config>(phase) ? 0 : sums[i];
  }
}

template <class Config>
DEVICE void finish_tile(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                        Sums<Config>& sums, EarlySteps<Config>& early,
                        typename Config::Epilogue& epilogue) {
  if constexpr (Config::kSplits) {
    if (!merge_sums(args, sums)) {
      return;
    }
  }
  if (epilogue.skips(share)) {
    return;
  }
  if constexpr (Config::kPhaseSpacing > 1) {
    clear_empty_phases(args, share, sums);
  }
  if constexpr (!Config::kFetchesAhead) {
    early.fetch(args, tile, share);
  }
  early.template apply<float>(sums);
  if constexpr (Config::kMeasuresSums && Config::Aside::kEmpty) {
    measure_sums(args, tile, share, sums);
  }
  if constexpr (kScopeOf<Config> == kAllPositions) {
    total_sums(args, tile, share, sums);
  }
  if constexpr (Config::kNormalizes) {
    normalize_sums(args, tile, share, sums);
  }
  epilogue.store(tile, share, sums);
  if constexpr (Config::kMeasuresSums && !Config::Aside::kEmpty) {
    StepsOnSums aside(args.sink.aside);
    aside.fetch(args, tile, share);
    aside.template apply<typename Config::Output::Element>(sums);
    measure_sums(args, tile, share, sums);
  }
}

template <class Config>
DEVICE void compute_tiles(const Args<Config>& args, int warpgroup) {
  const Seat seat = {warpgroup % Config::kCrews, warpgroup % Config::kChannelBlocks,
                     warpgroup % Config::kPositionBlocks};
  Multiplier<Config> multiplier(args, seat);
  typename Config::Epilogue epilogue(args, warpgroup);
  const int first = first_tile(args) + seat.crew * ptx::block_count();
  for (int index = first; index < args.tiling.count; index += Config::kCrews * ptx::block_count()) {
    EarlySteps<Config> early(args.early);
    if constexpr (Config::kFetchesAhead) {
      const Tile tile = tile_at(args, index);
      early.fetch(args, tile, share_of(args, tile, seat));
    }
    epilogue.expect(index, seat);
    Sums<Config> sums;
    multiplier.multiply_tile(index, sums);
    const Tile tile = tile_at(args, index);
    finish_tile(args, tile, share_of(args, tile, seat), sums, early, epilogue);
  }
  epilogue.end();
  // The other block may still have slots to release in this one.
  if (is_paired(args)) {
    ptx::sync_warp();
    ptx::meet_cluster();
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  static_assert(Config::kCrews * Config::kChannelBlocks * Config::kPositionBlocks == 2);
  set_up_barriers(args);
  if constexpr (Config::kStartsEarly) {
    if (!ptx::take_turn()) {
      return;
    }
  }
  fill_shared_memory(args);
  const int warpgroup = ptx::warp_index() / 4;
  if (warpgroup == 0) {
    Config::Core::become_loader();
    load_tiles(args);
  } else {
    Config::Core::become_multiplier();
    compute_tiles(args, warpgroup - 1);
  }
}
