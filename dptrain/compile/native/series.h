// Sums with the polynomials T_8i(u) T_j(u) of `model/table.py`, which are never written to memory.
//
// No library has these sums. The Python form has to store the polynomials: through Inductor, a step of DPA1
// with a table of 96 points takes 1.3 times as long.
#pragma once
#include <vector>

#include "openblas.h"
#include "simd.h"

namespace dptrain {

constexpr int kBlock = 8;

// Chebyshev's polynomials of one vector: T_0 to T_7, and T_8i for i below `n_high`.
template <class T>
inline void chebyshev(Vector<T> u, Vector<T>* low, Vector<T>* high, Int n_high) {
  low[0] = high[0] = Vector<T>{} + 1;
  low[1] = u;
  for (int j = 2; j < kBlock; ++j) low[j] = 2 * u * low[j - 1] - low[j - 2];
  const Vector<T> t8 = high[1] = 2 * u * low[kBlock - 1] - low[kBlock - 2];
  for (Int i = 2; i < n_high; ++i) high[i] = 2 * t8 * high[i - 1] - high[i - 2];
}

// One row: `edges` is (components, width), `series` (components, points) and contiguous, and `u` has one row.
template <class T>
struct SeriesRow {
  Matrix<T> edges;
  Matrix<T> series;
  Matrix<T> u;

  Int components() const { return edges.rows; }
  Int width() const { return edges.columns; }
  Int points() const { return series.columns; }
};

// Return room for `count` vectors, which lasts until this thread asks again.
template <class T>
Vector<T>* scratch(Int count) {
  thread_local std::vector<Vector<T>> buffer;
  if (Int(buffer.size()) < count) buffer.resize(count);
  return buffer.data();
}

// The coefficients for T_0 to T_7, in as few vectors as they fit.
template <class T>
struct Octet {
  static constexpr int kWidth = std::min<Int>(kLanes<T>, kBlock), kParts = kBlock / kWidth;
  typedef T Part __attribute__((vector_size(kWidth * sizeof(T)), aligned(alignof(T)), may_alias));
};

// Sum the edges' values times each polynomial into the series.
//
// A vector has a lane for each of T_0 to T_7. With a lane for each edge, adding up the lanes would
// cost more than the rest.
template <class T>
void project(const SeriesRow<T>& row) {
  using Part = typename Octet<T>::Part;
  constexpr int parts = Octet<T>::kParts;
  constexpr int at_once = kBlock / parts;
  const Int n_high = row.points() / kBlock;
  const Int vectors = ceil_div(row.width(), kLanes<T>);
  const Int padded = vectors * kLanes<T>;
  const Int octets = row.components() * n_high;
  // weights (octets, edges) times lows (edges, 8). The sums of the spare rows of weights are dropped.
  Vector<T>* weights = scratch<T>((octets + at_once + kBlock) * vectors + n_high);
  Vector<T>* high = weights + (octets + at_once) * vectors;
  T* lows = reinterpret_cast<T*>(high + n_high);
  for (Int v = 0; v < vectors; ++v) {
    const Int first = v * kLanes<T>;
    const Int count = row.width() - first;
    Vector<T> low[kBlock];
    chebyshev<T>(load(row.u.at(0, first), row.u.column_stride, count), low, high, n_high);
    for (int j = 0; j < kBlock; ++j) store(lows + first * kBlock + j, kBlock, count, low[j]);
    for (Int c = 0; c < row.components(); ++c) {
      const Vector<T> edge = load(row.edges.at(c, first), row.edges.column_stride, count);
      for (Int i = 0; i < n_high; ++i) weights[(c * n_high + i) * vectors + v] = edge * high[i];
    }
  }
  for (Int first = 0; first < octets; first += at_once) {
    Part sum[kBlock] = {};
    const T* weight = reinterpret_cast<const T*>(weights + first * vectors);
    const Part* low = reinterpret_cast<const Part*>(lows);
    for (Int edge = 0; edge < row.width(); ++edge, low += parts) {
#pragma GCC unroll 8
      for (int k = 0; k < kBlock; ++k) sum[k] += weight[k / parts * padded + edge] * low[k % parts];
    }
    Part* to = reinterpret_cast<Part*>(row.series.data + first * kBlock);
#pragma GCC unroll 8
    for (int k = 0; k < kBlock; ++k) {
      if (first + k / parts < octets) to[k] = sum[k];
    }
  }
}

// Evaluate the series at each edge. A vector has a lane for each edge.
template <class T>
void evaluate(const SeriesRow<T>& row) {
  const Int n_high = row.points() / kBlock;
  Vector<T>* high = scratch<T>(n_high);
  for (Int first = 0; first < row.width(); first += kLanes<T>) {
    Vector<T> low[kBlock];
    chebyshev<T>(load(row.u.at(0, first), row.u.column_stride, row.width() - first), low, high, n_high);
    for (Int c = 0; c < row.components(); ++c) {
      Vector<T> sum[kBlock] = {};
      const T* coefficient = row.series.at(c, 0);
      for (Int i = 0; i < n_high; ++i, coefficient += kBlock) {
#pragma GCC unroll 8
        for (int j = 0; j < kBlock; ++j) sum[j] += coefficient[j] * high[i];
      }
      Vector<T> total = sum[0];
#pragma GCC unroll 8
      for (int j = 1; j < kBlock; ++j) total += sum[j] * low[j];
      store(row.edges.at(c, first), row.edges.column_stride, row.width() - first, total);
    }
  }
}

}  // namespace dptrain
