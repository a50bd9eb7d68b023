// Sums with the polynomials T_8i(u) T_j(u) of `model/series.py`, which are never written to memory.
#pragma once
#include <vector>

#include "product.h"

namespace dptrain {

constexpr int kBlock = 8;

// Chebyshev's polynomials of one vector: T_0 to T_7, and T_8i for i below `n_high`.
template <class T>
inline void chebyshev(Vector<T> u, Vector<T>* low, Vector<T>* high, Int n_high) {
  low[0] = high[0] = Vector<T>{} + 1, low[1] = u;
  for (int j = 2; j < kBlock; ++j) low[j] = 2 * u * low[j - 1] - low[j - 2];
  const Vector<T> t8 = high[1] = 2 * u * low[kBlock - 1] - low[kBlock - 2];
  for (Int i = 2; i < n_high; ++i) high[i] = 2 * t8 * high[i - 1] - high[i - 2];
}

// One row: `edges` is (components, width), `series` (components, points), and `u` has one row.
template <class T>
struct SeriesRow {
  Matrix<T> edges, series, u;
  Int components, width, points;
};

template <class T>
Vector<T>* scratch(Int count) {
  thread_local std::vector<Vector<T>> buffer;
  if (Int(buffer.size()) < count) buffer.resize(count);
  return buffer.data();
}

template <class T>
void project(const SeriesRow<T>& row) {
  const Int n_high = row.points / kBlock, vectors = ceil_div(row.width, kLanes<T>);
  const Int stride = kBlock + n_high + row.components;
  Vector<T>* factors = scratch<T>(vectors * stride);
  for (Int v = 0; v < vectors; ++v) {
    const Int first = v * kLanes<T>, count = row.width - first;
    Vector<T>* own = factors + v * stride;
    chebyshev<T>(load(row.u.at(0, first), row.u.column_step, count), own, own + kBlock, n_high);
    for (Int c = 0; c < row.components; ++c) {
      own[kBlock + n_high + c] = load(row.edges.at(c, first), row.edges.column_step, count);
    }
  }
  for (Int c = 0; c < row.components; ++c) {
    for (Int i = 0; i < n_high; ++i) {
      Vector<T> sum[kBlock] = {};
      for (const Vector<T>* own = factors; own < factors + vectors * stride; own += stride) {
        const Vector<T> weight = own[kBlock + i] * own[kBlock + n_high + c];
#pragma GCC unroll 8
        for (int j = 0; j < kBlock; ++j) sum[j] += weight * own[j];
      }
#pragma GCC unroll 8
      for (int j = 0; j < kBlock; ++j) {
        T total = sum[j][0];
        for (Int lane = 1; lane < kLanes<T>; ++lane) total += sum[j][lane];
        *row.series.at(c, kBlock * i + j) = total;
      }
    }
  }
}

// The series of a row must be contiguous.
template <class T>
void evaluate(const SeriesRow<T>& row) {
  const Int n_high = row.points / kBlock;
  Vector<T>* high = scratch<T>(n_high);
  for (Int first = 0; first < row.width; first += kLanes<T>) {
    Vector<T> low[kBlock];
    chebyshev<T>(load(row.u.at(0, first), row.u.column_step, row.width - first), low, high, n_high);
    for (Int c = 0; c < row.components; ++c) {
      Vector<T> sum[kBlock] = {};
      const T* coefficient = row.series.at(c, 0);
      for (Int i = 0; i < n_high; ++i, coefficient += kBlock) {
#pragma GCC unroll 8
        for (int j = 0; j < kBlock; ++j) sum[j] += coefficient[j] * high[i];
      }
      Vector<T> total = sum[0];
#pragma GCC unroll 8
      for (int j = 1; j < kBlock; ++j) total += sum[j] * low[j];
      store(row.edges.at(c, first), row.edges.column_step, row.width - first, total);
    }
  }
}

}  // namespace dptrain
