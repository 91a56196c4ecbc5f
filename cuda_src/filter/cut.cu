// Cuts the value into overlapping blocks. With kOfWeights it pads the weights to a block instead.
#include "filter/spectra.cuh"

template <class Config>
struct Args {
  Correlation<Config> correlation;
  Blocks blocks;
  Walk walk;
};

template <class Config>
DEVICE Complex<Real> weight_at(const Args<Config>& args, const Block& block, const Spot& tap) {
  const auto& frame = args.correlation.frame;
  const bool exists = tap.plane < frame.depth().taps && tap.row < frame.rows().taps &&
                      tap.column < frame.columns().taps;
  const Index offset = block.stack.weights + tap.plane * frame.depth().tap_stride +
                       tap.row * frame.rows().tap_stride + tap.column * frame.columns().tap_stride;
  const auto weight = args.correlation.weights.read_or_zero(offset, exists);
  return {weight.part[0], Config::kWeightParts == 2 ? -weight.part[Config::kWeightParts - 1] : 0};
}

// What no result needs stays zero, so that a large number there adds no error.
template <class Config>
DEVICE auto value_at(const Args<Config>& args, const Block& block, const Spot& spot) {
  const auto& frame = args.correlation.frame;
  bool needed = block.exists;
  const auto source = [&](const Axis& axis, Index at) {
    needed &= at < axis.length + axis.taps - 1;
    return frame.source(axis, at);
  };
  const Index plane = source(frame.depth(), block.corner.plane + spot.plane);
  const Index row = source(frame.rows(), block.corner.row + spot.row);
  const Index column = source(frame.columns(), block.corner.column + spot.column);
  const auto value = args.correlation.x.read(frame.in_value(block.stack, plane, row, column));
  return needed ? value : decltype(value){};
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const int box = args.walk.box();
  const Block block(args.correlation.frame, args.blocks, box * (1 + Config::kPairs));
  const Block partner(args.correlation.frame, args.blocks, box * 2 + 1);
  Complex<Real> values[Walk::kRounds];
  args.walk.template for_each<Config::kThreads>([&](int round, const Spot& spot, bool) {
    if constexpr (Config::kOfWeights) {
      values[round] = weight_at(args, block, spot);
    } else if constexpr (Config::kPairs) {
      values[round] = {value_at(args, block, spot).part[0], value_at(args, partner, spot).part[0]};
    } else {
      const auto value = value_at(args, block, spot);
      values[round] = {value.part[0],
                       Config::kInputParts == 2 ? value.part[Config::kInputParts - 1] : 0};
    }
  });
  args.walk.template for_each<Config::kThreads>([&](int round, const Spot& spot, bool exists) {
    const Index offset = args.blocks.offset(box, spot);
    if (exists && Config::kHalves) {
      static_cast<Real*>(args.blocks.data)[offset] = values[round].real;
    } else if (exists) {
      static_cast<Complex<Real>*>(args.blocks.data)[offset] = values[round];
    }
  });
}
