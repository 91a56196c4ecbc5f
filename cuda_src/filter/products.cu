// Multiplies the blocks' spectra by the conjugate of that of the conjugated weights.
#include "common/element.cuh"
#include "common/index.cuh"

template <class Config>
struct Args {
  ARG Complex<Real>* spectra;
  ARG const Complex<Real>* weights;
  ARG Index count;
  Divisor weight_count;
  ARG Real scale;  // cuFFT's transforms have none.
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const auto index_of = [](int round) {
    return (Index(ptx::block_index()) * Config::kRounds + round) * Config::kThreads +
           ptx::thread_index();
  };
  Complex<Real> products[Config::kRounds];
#pragma unroll
  for (int round = 0; round < Config::kRounds; ++round) {
    const Index index = lesser(index_of(round), args.count - 1);
    const auto value = args.spectra[index];
    const auto weight = args.weights[args.weight_count.split(index).remainder];
    const Real real = weight.real * args.scale;
    const Real imaginary = weight.imaginary * args.scale;
    products[round] = {value.real * real + value.imaginary * imaginary,
                       value.imaginary * real - value.real * imaginary};
  }
#pragma unroll
  for (int round = 0; round < Config::kRounds; ++round) {
    if (index_of(round) < args.count) {
      args.spectra[index_of(round)] = products[round];
    }
  }
}
