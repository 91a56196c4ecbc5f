// Has the compiler spell out the parameters of a user's kernel. The lines end up in the cubin,
// where _kernel/parameters.py reads them, so nothing has to run.
#pragma once

namespace cupy_fused_parameters {

// An enumeration is passed as its integer.
template <class T, bool = __is_enum(T)>
struct Plain {
  using Type = T;
};

template <class T>
struct Plain<T, true> {
  using Type = __underlying_type(T);
};

// A pointer to rows, such as `float (*)[3]`, points to their elements.
template <class T, bool kWritten = true>
struct Target {
  using Type = typename Plain<T>::Type;
  static constexpr bool kIsWritten = kWritten;
};

template <class T, bool kWritten>
struct Target<const T, kWritten> : Target<T, false> {};

template <class T, bool kWritten>
struct Target<volatile T, kWritten> : Target<T, kWritten> {};

template <class T, bool kWritten>
struct Target<const volatile T, kWritten> : Target<T, false> {};

template <class T>
struct Rows : Target<T> {};

template <class T, decltype(sizeof(0)) kLength>
struct Rows<T[kLength]> : Rows<T> {};

template <class T>
struct Room {
  static constexpr int kBytes = sizeof(T);
  static constexpr int kAlignment = alignof(T);
};

template <>
struct Room<void> : Room<char> {};

// `kUse` is 0 for a value, 1 for a pointer to const, and 2 for any other pointer.
template <int kPlace, int kUse, int kBytes, int kAlignment, class Element>
__device__ const char* parameter() {
  return __PRETTY_FUNCTION__;
}

template <int kPlace, class T>
__device__ const char* line(T*) {
  return parameter<kPlace, 0, sizeof(T), alignof(T), typename Plain<T>::Type>();
}

template <int kPlace, class T>
__device__ const char* line(T**) {
  using Element = typename Rows<T>::Type;
  constexpr int kUse = 1 + Rows<T>::kIsWritten;
  return parameter<kPlace, kUse, Room<Element>::kBytes, Room<Element>::kAlignment, Element>();
}

template <int kPlace>
__device__ void list(const char**, void (*)()) {}

template <int kPlace, class First, class... Rest>
__device__ void list(const char** lines, void (*)(First, Rest...)) {
  lines[kPlace] = line<kPlace>(static_cast<First*>(nullptr));
  list<kPlace + 1>(lines, static_cast<void (*)(Rest...)>(nullptr));
}

}  // namespace cupy_fused_parameters
