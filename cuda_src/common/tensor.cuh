// Arrays as the kernels see them: three axes (sample, channel, inner), accessed in short runs.
#pragma once

#include "common/element.cuh"
#include "common/index.cuh"
#include "ptx/memory.cuh"

// An element, or the first of a run. When it is not `wanted`, `inner` may be out of range, and what
// is loaded there is junk. Its sample and channel always exist.
struct Site {
  Index sample;
  Index channel;
  Index inner;
  bool wanted = true;
  int ahead = 0;  // Added to `inner`. Kept apart, a constant becomes the instruction's own offset.
  // Whether the same registers were last loaded at this sample and channel. An array that ignores
  // the position is then left as it is. The compiler would not move its loads out of a loop.
  bool again = false;
};

// The part of an array's description that is passed at run time. Strides count elements.
struct View {
  ARG void* data;
  ARG Index sample_stride;
  ARG Index channel_stride;
  ARG Index inner_stride;
};

// What is known of a stride at compile time.
enum Stride { kZero, kOne, kAny };

// Where the further elements of a run are.
enum Run { kRepeated, kPacked, kAlongChannels, kAlongInner };

// The part of an array's description that is compiled in.
template <class T, Stride kSample, Stride kChannel, Stride kInner, Run kRun>
struct Tensor {
  using Element = T;

  static DEVICE T* address(const View& view, Site site) {
    // Adding the channel last lets a thread's channels share one offset for each position.
    const Index position = scaled<kSample>(site.sample, view.sample_stride) +
                           scaled<kInner>(site.inner, view.inner_stride);
    return static_cast<T*>(view.data) +
           (position + scaled<kChannel>(site.channel, view.channel_stride)) +
           scaled<kInner>(site.ahead, view.inner_stride);
  }

  template <class Value, int kCount>
  static DEVICE void load(const View& view, Site site, Value (&run)[kCount]) {
    if (kInner == kZero && site.again) {
      return;
    }
    const T* first = address(view, site);
    if constexpr (kRun == kPacked) {
      unpack<T>(ptx::load_operand<sizeof(T) * kCount>(first, needs(site)), run);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        run[i] = convert<Value>(
            bit_cast<T>(ptx::load_operand<sizeof(T)>(first + i * run_stride(view), needs(site))));
      }
    }
  }

  template <class Value = Real>
  static DEVICE Value load_one(const View& view, Site site) {
    Value run[1];
    load(view, site, run);
    return run[0];
  }

  template <class Value, int kCount>
  static DEVICE void store_if(bool wanted, const View& view, T* first, const Value (&run)[kCount]) {
    Pack<T, kCount> pack;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pack.element[i] = convert<T>(run[i]);
    }
    if constexpr (kRun == kPacked) {
      ptx::store_if(wanted, first, bit_cast<Bits<sizeof(pack)>>(pack));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        ptx::store_if(wanted, first + i * run_stride(view),
                      bit_cast<Bits<sizeof(T)>>(pack.element[i]));
      }
    }
  }

  static DEVICE Real as_stored(Real value) {
    return rounded<T>(value);
  }

  // Loads that ignore the position are unconditional, so that those of all positions can merge.
  static DEVICE bool needs(Site site) {
    return kInner == kZero || site.wanted;
  }

  static DEVICE Index run_stride(const View& view) {
    if constexpr (kRun == kAlongChannels) {
      return view.channel_stride;
    } else if constexpr (kRun == kAlongInner) {
      return view.inner_stride;
    } else {
      return kRun == kPacked;
    }
  }

 private:
  template <Stride kKind>
  static DEVICE Index scaled(Index index, Index stride) {
    return kKind == kAny ? index * stride : kKind == kOne ? index : 0;
  }
};

// Stands in for an optional array that was not given.
template <int kValue>
struct Constant {
  template <int kCount>
  static DEVICE void load(const View&, Site, Real (&run)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      run[i] = kValue;
    }
  }

  template <class Value = Real>
  static DEVICE Value load_one(const View&, Site) {
    return kValue;
  }
};
