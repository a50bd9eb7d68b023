// Products of matrices with a few rows, of which DPA4 has one for each edge.
//
// Without AVX-512, OpenBLAS takes a buffer under a lock for every call, and copies both factors to it. For
// these products that takes several times as long as the arithmetic.
#pragma once
#include "openblas.h"
#include "simd.h"

namespace dptrain {

// The most multiplications in a product that counts as tiny. With AVX-512, OpenBLAS has kernels for them.
constexpr Int kTinyWork = kVectorBytes < 64 ? 12000 : 0;

// Return whether the rows of a matrix are whole pairs of vectors.
template <class T>
bool has_vector_rows(const Matrix<T>& matrix) {
  return matrix.column_stride == 1 && matrix.columns > 0 && matrix.columns % (2 * kLanes<T>) == 0;
}

// Make each row of the result a sum of the rows of `b`. The result may have any strides.
template <class T, int kVectors>
void combine_rows(const Product<T>& product) {
  const auto& [out, a, b, adds] = product;
  for (Int row = 0; row < out.rows; ++row) {
    for (Int column = 0; column < out.columns; column += kVectors * kLanes<T>) {
      Vector<T> sums[kVectors] = {};
      for (Int depth = 0; depth < a.columns; ++depth) {
        const T factor = *a.at(row, depth);
        const T* terms = b.at(depth, 0) + column;
        for (int i = 0; i < kVectors; ++i) sums[i] += factor * load(terms + i * kLanes<T>);
      }
      for (int i = 0; i < kVectors; ++i) {
        T* to = out.at(row, column + i * kLanes<T>);
        if (adds) sums[i] += load(to, out.column_stride, kLanes<T>);
        store(to, out.column_stride, kLanes<T>, sums[i]);
      }
    }
  }
}

template <class T>
void sum_rows(const Product<T>& product) {
  product.b.columns % (4 * kLanes<T>) == 0 ? combine_rows<T, 4>(product) : combine_rows<T, 2>(product);
}

// Make each column of the result a sum of the columns of `a`.
template <class T>
void sum_columns(const Product<T>& product) {
  sum_rows<T>({product.out.transposed(), product.b.transposed(), product.a.transposed(), product.adds});
}

// Make each entry of the result the dot product of a row of `a` and a column of `b`.
template <class T>
void take_dots(const Product<T>& product) {
  const auto& [out, a, b, adds] = product;
  for (Int row = 0; row < out.rows; ++row) {
    for (Int column = 0; column < out.columns; ++column) {
      const T* left = a.at(row, 0);
      const T* right = b.at(0, column);
      Vector<T> sums = {};
      for (Int depth = 0; depth < a.columns; depth += 2 * kLanes<T>) {
        sums += load(left + depth) * load(right + depth);
        sums += load(left + depth + kLanes<T>) * load(right + depth + kLanes<T>);
      }
      T* to = out.at(row, column);
      *to = sum_of_lanes<T>(sums) + (adds ? *to : 0);
    }
  }
}

template <class T>
using TinyKernel = void (*)(const Product<T>&);

// Return the kernel for products of this shape and layout, or null if they are for OpenBLAS.
template <class T>
TinyKernel<T> tiny_kernel(const Product<T>& product) {
  if (product.work() > kTinyWork) return nullptr;
  if (has_vector_rows(product.b)) return sum_rows<T>;
  if (has_vector_rows(product.a) && has_vector_rows(product.b.transposed())) return take_dots<T>;
  if (has_vector_rows(product.a.transposed())) return sum_columns<T>;
  return nullptr;
}

}  // namespace dptrain
