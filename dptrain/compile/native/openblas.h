// Matrix products through OpenBLAS, on OpenMP's threads. This file needs neither torch nor Python.
//
// OpenBLAS's own threads would compete with OpenMP's, which spin between Inductor's loops: a step of se_e2_a
// then takes 2.7 times as long. So OpenBLAS has one thread, and each of OpenMP's calls it for a part of the
// work. The parts depend only on the shapes and the number of threads, so a run repeats bit for bit.
#pragma once
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

namespace dptrain {

using Int = int64_t;

// The name by which the dynamic linker knows the library of the wheel scipy-openblas32, whatever its file's.
constexpr char kOpenBlasName[] = "libscipy_openblas.so";

template <class T>
using Gemm = void(int order, int transpose_a, int transpose_b, int m, int n, int k, T alpha, const T* a, int lda,
                  const T* b, int ldb, T beta, T* c, int ldc);
template <class T>
inline Gemm<T>* gemm = nullptr;

// Take the products from a result of `dlopen`. If that has failed, end the process: this runs while our own
// library is being loaded, where nothing could catch an exception.
inline void use_openblas(void* library) {
  if (!library) {
    const char* reason = dlerror();
    fprintf(stderr, "dptrain: OpenBLAS cannot be loaded: %s\n", reason ? reason : "it is missing");
    _Exit(EXIT_FAILURE);
  }
  gemm<float> = reinterpret_cast<Gemm<float>*>(dlsym(library, "scipy_cblas_sgemm"));
  gemm<double> = reinterpret_cast<Gemm<double>*>(dlsym(library, "scipy_cblas_dgemm"));
  // The user's program may have loaded it before, with more threads.
  reinterpret_cast<void (*)(int)>(dlsym(library, "scipy_openblas_set_num_threads"))(1);
}

constexpr int kCblasRowMajor = 101;
constexpr int kCblasNoTrans = 111;
constexpr int kCblasTrans = 112;

// Waking a thread costs about as much as this many multiplications.
constexpr Int kWorkPerThread = 50000;
// Up to this many multiplications, OpenBLAS's AVX-512 kernels read the factors where they lie. Above it they
// copy both first, which for a narrow product costs as much as the arithmetic.
constexpr Int kWorkWithoutCopy = 1000000;
// The slices of a narrow product are a multiple of this long, and so of the sizes of the kernels' tiles.
constexpr Int kSliceStep = 24;
// The most numbers in a right factor that is worth transposing; such a copy stays in the second cache.
constexpr Int kLargestTransposed = 40000;

template <class T>
struct Matrix {
  T* data;
  Int rows;
  Int columns;
  Int row_stride;
  Int column_stride;

  T* at(Int row, Int column) const { return data + row * row_stride + column * column_stride; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix row_range(Int begin, Int end) const {
    return {at(begin, 0), end - begin, columns, row_stride, column_stride};
  }
  Matrix column_range(Int begin, Int end) const { return transposed().row_range(begin, end).transposed(); }

  bool is_row_major() const {
    return (column_stride == 1 || columns <= 1) && (row_stride >= columns || rows <= 1);
  }
  bool suits_blas() const { return is_row_major() || transposed().is_row_major(); }
};

enum class Axis { kRows, kColumns, kDepth };

// out = a b, or out += a b if `adds`. `out` is row-major, and the others row-major or column-major.
template <class T>
struct Product {
  Matrix<T> out;
  Matrix<T> a;
  Matrix<T> b;
  bool adds;

  Int work() const { return out.rows * out.columns * a.columns; }
  Int length(Axis axis) const {
    return axis == Axis::kRows ? out.rows : axis == Axis::kColumns ? out.columns : a.columns;
  }
  Axis longer_side() const { return out.rows >= out.columns ? Axis::kRows : Axis::kColumns; }

  // A slice of the depth adds to the result of the slices before it.
  Product slice(Axis axis, Int begin, Int end) const {
    if (axis == Axis::kRows) return {out.row_range(begin, end), a.row_range(begin, end), b, adds};
    if (axis == Axis::kColumns) return {out.column_range(begin, end), a, b.column_range(begin, end), adds};
    return {out, a.column_range(begin, end), b.row_range(begin, end), adds || begin > 0};
  }
  // The slices `first` up to `last`, of `count` equal ones.
  Product share(Axis axis, Int first, Int last, Int count) const {
    return slice(axis, length(axis) * first / count, length(axis) * last / count);
  }
};

template <class T>
void call_gemm(const Product<T>& product) {
  const auto layout = [](const Matrix<T>& matrix) { return matrix.is_row_major() ? kCblasNoTrans : kCblasTrans; };
  // BLAS checks this stride even for an axis of length 1, to which torch may give any.
  const auto stride = [](const Matrix<T>& matrix) {
    const Matrix<T> stored = matrix.is_row_major() ? matrix : matrix.transposed();
    return std::max<Int>({stored.row_stride, stored.columns, 1});
  };
  const auto& [out, a, b, adds] = product;
  gemm<T>(kCblasRowMajor, layout(a), layout(b), out.rows, out.columns, a.columns, 1, a.data, stride(a), b.data,
          stride(b), adds, out.data, stride(out));
}

// Return a row-major copy, which lasts until this thread makes the next.
template <class T>
Matrix<T> row_major_copy(const Matrix<T>& matrix) {
  thread_local std::vector<T> buffer(kLargestTransposed);
  const Matrix<T> copy{buffer.data(), matrix.rows, matrix.columns, matrix.columns, 1};
  for (Int row = 0; row < copy.rows; ++row) {
    for (Int column = 0; column < copy.columns; ++column) *copy.at(row, column) = *matrix.at(row, column);
  }
  return copy;
}

// Multiply on the calling thread. A narrow product is done in slices that OpenBLAS need not copy.
template <class T>
void multiply(Product<T> product) {
  // The kernels that copy nothing take few column-major right factors, such as the backward pass has.
  const bool is_b_small = product.b.rows * product.b.columns <= kLargestTransposed;
  if (!product.b.is_row_major() && is_b_small && product.out.rows >= kSliceStep) {
    product.b = row_major_copy(product.b);
  }
  if (product.work() <= kWorkWithoutCopy) return call_gemm(product);
  const bool is_deep = product.length(Axis::kDepth) > product.length(product.longer_side());
  const Axis axis = is_deep ? Axis::kDepth : product.longer_side();
  const Int length = product.length(axis);
  const Int step = kWorkWithoutCopy / (product.work() / length) / kSliceStep * kSliceStep;
  if (step == 0) return call_gemm(product);
  for (Int begin = 0; begin < length; begin += step) {
    call_gemm(product.slice(axis, begin, std::min(begin + step, length)));
  }
}

// Return one of `count` blocks of a product's result, which come from halving its longer side again and again.
template <class T>
Product<T> block(const Product<T>& product, Int index, Int count) {
  if (count == 1) return product;
  const Int half = count / 2;
  const Axis axis = product.longer_side();
  if (index < half) return block(product.share(axis, 0, half, count), index, half);
  return block(product.share(axis, half, count, count), index - half, count - half);
}

// Share one product among threads. Each gets a block of the result, and in a deep product, such as a weight's
// gradient, a layer of the depth. Layers after the first need results of their own, which are added in order.
template <class T>
void multiply_in_parallel(const Product<T>& product, int threads) {
  const Int parts = std::clamp<Int>(product.work() / kWorkPerThread, 1, threads);
  if (parts == 1) return multiply(product);
  const Matrix<T> out = product.out;
  Int layers = std::min(parts, 1 + product.length(Axis::kDepth) / (4 * product.length(product.longer_side())));
  while (parts % layers != 0) --layers;
  const Int size = out.rows * out.columns;
  const std::unique_ptr<T[]> partial_sums(new T[(layers - 1) * size]);
  const auto result_of = [&](Int layer) {
    return Matrix<T>{partial_sums.get() + (layer - 1) * size, out.rows, out.columns, out.columns, 1};
  };
  // The team keeps its full size: libgomp ends the spare threads of a smaller one, and starts them again.
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (Int part = 0; part < parts; ++part) {
      const Int layer = part % layers;
      Product<T> share = product.share(Axis::kDepth, layer, layer + 1, layers);
      if (layer > 0) share = {result_of(layer), share.a, share.b, false};
      multiply(block(share, part / layers, parts / layers));
    }
#pragma omp for schedule(static) nowait
    for (Int row = 0; row < out.rows; ++row) {
      for (Int layer = 1; layer < layers; ++layer) {
        T* sum = out.at(row, 0);
        const T* term = result_of(layer).at(row, 0);
#pragma omp simd
        for (Int column = 0; column < out.columns; ++column) sum[column] += term[column];
      }
    }
  }
}

// Do `product_at(i)` for each i below `count`. Large products are shared among the threads, one after another,
// and the small ones are dealt out whole.
template <class ProductAt>
void multiply_all(Int count, ProductAt product_at, int threads) {
  constexpr Int kWorkPerCall = 1000;
  Int total_work = 0;
  for (Int i = 0; i < count; ++i) total_work += product_at(i).work() + kWorkPerCall;
  const Int largest_small = std::max(total_work / (8 * threads), 2 * kWorkPerThread);
  Int small_work = 0;
  for (Int i = 0; i < count; ++i) {
    const auto product = product_at(i);
    if (product.work() > largest_small) {
      multiply_in_parallel(product, threads);
    } else {
      small_work += product.work() + kWorkPerCall;
    }
  }
#pragma omp parallel for schedule(static) num_threads(threads) if (small_work > 2 * kWorkPerThread)
  for (Int i = 0; i < count; ++i) {
    const auto product = product_at(i);
    if (product.work() <= largest_small) multiply(product);
  }
}

}  // namespace dptrain
