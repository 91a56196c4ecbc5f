// Adds to and multiplies complex values. It also moves them to and from arrays that keep the two
// parts as separate channels, which is how the convolution kernels see them.
#include "common/element.cuh"
#include "common/index.cuh"
#include "ptx/memory.cuh"

// Strides and offsets count parts.
template <int kRank>
struct Place {
  ARG void* data;       // The first real part.
  ARG Index imaginary;  // From a real part to its imaginary one.
  ARG Real sign;        // Of imaginary parts as they are loaded.
  ARG long long strides[kRank];

  DEVICE Index offset(const Index (&site)[kRank]) const {
    Index sum = 0;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      sum += site[axis] * Index(strides[axis]);
    }
    return sum;
  }
};

template <int kRank>
struct Operand {
  Place<kRank> array;
  ARG Real number[2];  // If there is no array.
};

// Paired parts move in one access. A store of kOnlyReal drops the imaginary part.
enum Parts { kOnlyReal, kPaired, kApart };

template <class T, Parts kParts>
struct Array {
  static constexpr bool kIsReal = kParts == kOnlyReal;

  template <class Value, int kRank>
  static DEVICE Complex<Value> load(const Place<kRank>& place, const Index (&site)[kRank]) {
    const T* real = static_cast<const T*>(place.data) + place.offset(site);
    if constexpr (kParts == kOnlyReal) {
      return {convert<Value>(read<T>(real)), 0};
    } else {
      const Complex<T> parts = kParts == kPaired
                                   ? read<Complex<T>>(real)
                                   : Complex<T>{read<T>(real), read<T>(real + place.imaginary)};
      return {Value(parts.real), place.sign * Value(parts.imaginary)};
    }
  }

  template <class Value, int kRank>
  static DEVICE Complex<Value> load(const Operand<kRank>& operand, const Index (&site)[kRank]) {
    return load<Value>(operand.array, site);
  }

  template <class Value, int kRank>
  static DEVICE void store_if(bool wanted, const Place<kRank>& place, Index offset,
                              Complex<Value> value) {
    T* real = static_cast<T*>(place.data) + offset;
    if constexpr (kParts == kPaired) {
      write_if(wanted, real, Complex<T>{T(value.real), T(value.imaginary)});
    } else {
      write_if(wanted, real, convert<T>(value.real));
    }
    if constexpr (kParts == kApart) {
      write_if(wanted, real + place.imaginary, T(value.imaginary));
    }
  }

 private:
  template <class Unit>
  static DEVICE Unit read(const T* address) {
    return bit_cast<Unit>(ptx::load_operand<sizeof(Unit)>(address));
  }

  template <class Unit>
  static DEVICE void write_if(bool wanted, T* address, Unit unit) {
    ptx::store_if(wanted, address, bit_cast<Bits<sizeof(Unit)>>(unit));
  }
};

template <Parts kParts>
struct Number {
  static constexpr bool kIsReal = kParts == kOnlyReal;

  template <class Value, int kRank>
  static DEVICE Complex<Value> load(const Operand<kRank>& operand, const Index (&)[kRank]) {
    return {operand.number[0], operand.array.sign * operand.number[1]};
  }
};

template <class From>
struct Plus : From {
  template <class Value>
  static DEVICE Complex<Value> of(Complex<Value> a, Complex<Value> b) {
    return {a.real + b.real, a.imaginary + b.imaginary};
  }
};

template <class From>
struct Times : From {
  template <class Value>
  static DEVICE Complex<Value> of(Complex<Value> a, Complex<Value> b) {
    if constexpr (From::kIsReal) {
      return {a.real * b.real, a.imaginary * b.real};
    } else {
      return {a.real * b.real - a.imaginary * b.imaginary,
              a.real * b.imaginary + a.imaginary * b.real};
    }
  }
};

template <class... Step>
struct InTurn {
  static constexpr int kOperands = sizeof...(Step) ? sizeof...(Step) : 1;

  template <class Value, int kRank>
  static DEVICE void apply(Complex<Value>& value, [[maybe_unused]] const Operand<kRank>* operand,
                           [[maybe_unused]] const Index (&site)[kRank]) {
    ((value = Step::of(value, Step::template load<Value>(*operand++, site))), ...);
  }
};

template <class Config>
struct Args {
  Place<Config::kRank> x;
  Place<Config::kRank> out;
  Operand<Config::kRank> operands[Config::Operations::kOperands];
  Divisor sizes[Config::kRank];  // The fastest first.
  ARG Index count;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  using Value = typename Config::Value;
  const Index first =
      Index(ptx::block_index()) * (Config::kThreads * Config::kElements) + ptx::thread_index();
  Complex<Value> values[Config::kElements];
  Index offsets[Config::kElements];
#pragma unroll
  for (int i = 0; i < Config::kElements; ++i) {
    Index rest = lesser(first + i * Config::kThreads, args.count - 1);
    Index site[Config::kRank];
#pragma unroll
    for (int axis = 0; axis < Config::kRank; ++axis) {
      const auto [outer, index] = args.sizes[axis].split(rest);
      site[axis] = index;
      rest = outer;
    }
    values[i] = Config::Input::template load<Value>(args.x, site);
    Config::Operations::apply(values[i], args.operands, site);
    offsets[i] = args.out.offset(site);
  }
#pragma unroll
  for (int i = 0; i < Config::kElements; ++i) {
    const bool exists = first + i * Config::kThreads < args.count;
    Config::Output::store_if(exists, args.out, offsets[i], values[i]);
  }
}
