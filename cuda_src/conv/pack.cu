// Packs the tiled kernel's weights ahead of it, where there are too many for each block to do that.
#include "conv/tiled/packing.cuh"

template <class Config>
struct Args {
  Geometry geometry;
  Phases phases;
  Windows windows;
  Packing packing;
  ARG char* packed;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const Index index = Index(ptx::block_index()) * Config::kThreads + ptx::thread_index();
  pack_chunk<Config>(args.packing, args.geometry, args.phases, args.windows, 0, index, args.packed);
}
