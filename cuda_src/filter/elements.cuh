// How a filter reads its value and writes its result, each real, complex or integer.
#pragma once

#include "filter/frame.cuh"
#include "steps/steps.cuh"

// With two parts it is complex.
template <int kParts, class Value = Real>
struct Number {
  Value part[kParts];
};

template <class T>
DEVICE T load_element(const void* data, Index offset, bool wanted) {
  return bit_cast<T>(ptx::load_operand<sizeof(T)>(static_cast<const T*>(data) + offset, wanted));
}

template <int kParts, class Value = Real, class T>
DEVICE Number<kParts, Value> number_of(T element) {
  return {{convert<Value>(element)}};
}

template <int kParts, class Value = Real, class T>
DEVICE Number<kParts, Value> number_of(Complex<T> element) {
  return {{Value(element.real), Value(element.imaginary)}};
}

template <int kFirst, int kSecond, class Value>
DEVICE void multiply_add(const Number<kFirst, Value>& first, const Number<kSecond, Value>& second,
                         Number<greater(kFirst, kSecond), Value>& sum) {
#pragma unroll
  for (int i = 0; i < kFirst; ++i) {
#pragma unroll
    for (int j = 0; j < kSecond; ++j) {
      sum.part[i ^ j] += (i & j ? -first.part[i] : first.part[i]) * second.part[j];
    }
  }
}

template <int kParts>
DEVICE bool is_finite(const Number<kParts>& number) {
  return fabs(number.part[0]) <= kLargestReal && fabs(number.part[kParts - 1]) <= kLargestReal;
}

// See _problem/integers.py.
DEVICE long long truncated(Real value) {
  constexpr Real kSlack = sizeof(Real) == 8 ? 0x1p-46 : 0x1p-18;
  constexpr Real kMostSlack = sizeof(Real) == 8 ? 0x1p-12 : 0x1p-2;
  const Real nudged = value + copysign(lesser(fabs(value) * kSlack, kMostSlack), value);
  const Real signed_value = nudged >= Real(0x1p63) ? nudged - Real(0x1p64) : nudged;
  return signed_value >= Real(-0x1p63) && nudged < Real(0x1p64) ? (long long)signed_value : 0;
}

template <class T>
struct Conversion {
  static DEVICE T of(Real value) {
    return static_cast<T>(truncated(value));
  }

  static DEVICE T of_integer(unsigned long long value) {
    return static_cast<T>(value);
  }
};

template <>
struct Conversion<Bool> {
  static DEVICE Bool of(Real value) {
    return {Conversion<unsigned char>::of(value) != 0};
  }

  static DEVICE Bool of_integer(unsigned long long value) {
    return {value != 0};
  }
};

template <class T>
struct Rounding {
  static DEVICE T of(Real value) {
    return from_real<T>(value);
  }
};

template <>
struct Conversion<Half> : Rounding<Half> {};
template <>
struct Conversion<Bfloat> : Rounding<Bfloat> {};
template <>
struct Conversion<float> : Rounding<float> {};
template <>
struct Conversion<double> : Rounding<double> {};

// The value, after `pre` and with its constant outside.
template <class Config>
struct Source {
  using Element = typename Config::Input;
  static constexpr int kParts = Config::kInputParts;

  ARG const void* data;
  ARG Real fill[2];
  ARG Real imaginary_sign;
  typename Config::Pre pre;

  DEVICE Element load(const Place& place) const {
    return load_element<Element>(data, place.offset, place.site.wanted);
  }

  DEVICE Number<kParts> finish(Element loaded, const Site& site) const {
    Number<kParts> number = number_of<kParts>(loaded);
    Real real[1] = {number.part[0]};
    pre.apply(site, real);
    number.part[0] = real[0];
    if constexpr (kParts == 2) {
      number.part[1] *= imaginary_sign;
    }
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      number.part[i] = site.wanted ? number.part[i] : fill[i];
    }
    return number;
  }

  DEVICE Number<kParts> read(const Place& place) const {
    return finish(load(place), place.site);
  }

  DEVICE bool fills_with_zero() const {
    return fill[0] == 0 && fill[1] == 0;
  }
};

struct Array {
  ARG void* data;
};

// The result, before `post`.
template <class Config>
struct Sink {
  using Element = typename Config::Output;

  Array out;
  typename Config::Post post;

  template <int kCount>
  DEVICE void write(const Place& place, Real (&run)[kCount]) const {
    post.apply(place.site, run);
    Pack<Element, kCount> pack;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pack.element[i] = Conversion<Element>::of(run[i]);
    }
    store(place, pack);
  }

  DEVICE void write(const Place& place, Number<1> number) const {
    write(place, number.part);
  }

  DEVICE void write(const Place& place, Number<2> number) const {
    using Part = decltype(Element::real);
    store(place, Element{Part(number.part[0]), Part(number.part[1])});
  }

  template <class Stored>
  DEVICE void store(const Place& place, const Stored& stored) const {
    ptx::store_if(place.site.wanted, static_cast<Element*>(out.data) + place.offset,
                  bit_cast<Bits<sizeof(Stored)>>(stored));
  }
};
