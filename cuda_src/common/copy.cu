// Copies between two views of any rank. It serves the views that do not fold into three axes.
#include "common/bits.cuh"
#include "common/index.cuh"

struct CopyAxis {
  Divisor size;
  ARG Index source_stride;
  ARG Index target_stride;
};

template <class Config>
struct Args {
  ARG const void* source;
  ARG void* target;
  ARG Index count;
  CopyAxis axes[Config::kRank];  // The fastest first.
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  using Element = Bits<Config::kElementBytes>;
  Index rest = Index(ptx::block_index()) * Config::kThreads + ptx::thread_index();
  if (rest >= args.count) {
    return;
  }
  const Element* source = static_cast<const Element*>(args.source);
  Element* target = static_cast<Element*>(args.target);
#pragma unroll
  for (const CopyAxis& axis : args.axes) {
    const auto [outer, index] = axis.size.split(rest);
    source += index * axis.source_stride;
    target += index * axis.target_stride;
    rest = outer;
  }
  *target = *source;
}
