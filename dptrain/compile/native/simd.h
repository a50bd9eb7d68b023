// Vectors for `series.h` and `tiny.h`, as wide as this machine's, in the notation that GCC and Clang share.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>

namespace dptrain {

using Int = int64_t;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
  typedef T unaligned __attribute__((vector_size(kBytes), aligned(alignof(T)), may_alias));
};
template <class T>
using Vector = typename VectorOf<T>::type;
template <class T>
constexpr Int kLanes = kVectorBytes / sizeof(T);

template <class T>
inline Vector<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}

// The first `count` lanes from numbers `step` apart, and zeros in the rest.
template <class T>
inline Vector<T> load(const T* from, Int step, Int count) {
  if (step == 1 && count >= kLanes<T>) return load(from);
  Vector<T> value = {};
  for (Int lane = 0; lane < kLanes<T>; ++lane) value[lane] = lane < count ? from[lane * step] : 0;
  return value;
}

template <class T>
inline void store(T* to, Vector<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}

template <class T>
inline void store(T* to, Int step, Int count, Vector<T> value) {
  if (step == 1 && count >= kLanes<T>) return store(to, value);
  for (Int lane = 0; lane < std::min(count, kLanes<T>); ++lane) to[lane * step] = value[lane];
}

// Add the two halves of a vector, and so on until one lane is left.
template <class T, int kBytes = kVectorBytes, class Whole>
inline T sum_of_lanes(Whole whole) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return whole[0] + whole[1];
  } else {
    typename VectorOf<T, kBytes / 2>::type halves[2];
    std::memcpy(halves, &whole, kBytes);
    return sum_of_lanes<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

inline Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }

}  // namespace dptrain
