// What Python packs, as checks on a kernel's `Args`. _plan/arguments.py prints a template for each
// struct that it packs, which compiles only for an `S` with the same fields in the same places.
#pragma once

#ifdef __CUDACC_RTC__  // NVRTC has neither offsetof nor the built-in.
#define OFFSET(name) __INTADDR__(&((S*)0)->name)
#else
#define OFFSET(name) __builtin_offsetof(S, name)
#endif

#define FIELD(offset, name, Kind)                                            \
  static_assert(OFFSET(name) == offset, "Python packs " #name " elsewhere"); \
  static_assert(sizeof(Kind<decltype(S::name)>) > 0)

#define ARRAY(offset, name, Kind, count, bytes)                                      \
  static_assert(OFFSET(name) == offset, "Python packs " #name " elsewhere");         \
  static_assert(sizeof(S::name) == bytes, "Python packs " #name " in another size"); \
  static_assert(sizeof(Kind<typename Elements<decltype(S::name), count>::Type>) > 0)

#define SIZE(bytes) static_assert(sizeof(S) == bytes, "Python packs another number of fields")

namespace packed {

template <class T>
struct Integer {
  static_assert(T(1) % T(2) == 1);
};

template <class T>
struct Pointer;
template <class T>
struct Pointer<T*> {};

template <class T>
struct Scalar;
template <>
struct Scalar<Real> {};

template <class T>
struct Map {
  static_assert(sizeof(T) == 128 && alignof(T) == 64);
};

template <class T, int kCount>
struct Elements;
template <class T, int kCount>
struct Elements<T[kCount], kCount> {
  using Type = T;
};

}  // namespace packed
