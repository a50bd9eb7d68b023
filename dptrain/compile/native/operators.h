// The kernels as operators on tensors. `operators.py` declares them and says what each computes.
//
// Training reaches them through `registered.cpp`, and a package through `standalone.cpp`.
#pragma once
#include "openblas.h"
#include "series.h"
#include "tensors.h"
#include "tiny.h"

namespace dptrain {

// out = a b, or out += a b, for matrices or equal stacks of them.
inline void multiply_stacks(const Tensor& out, const Tensor& a, const Tensor& b, bool adds) {
  with_float_type(out, [&](auto zero) {
    using T = decltype(zero);
    const Stack<T> results(out), left(a), right(b);
    const auto product_at = [&](Int i) { return Product<T>{results[i], left[i], right[i], adds}; };
    const Int count = out.dim() == 3 ? out.size(0) : 1;
    const TinyKernel<T> kernel = tiny_kernel(product_at(0));
    if (!kernel) return multiply_all(count, product_at, get_num_threads());
#pragma omp parallel for schedule(static) if (count * product_at(0).work() > 2 * kWorkPerThread)
    for (Int i = 0; i < count; ++i) kernel(product_at(i));
  });
}

inline Tensor matmul(Tensor a, Tensor b, OptionalTensor c, OptionalTensor d) {
  Shape shape = shape_of(a);
  shape.back() = b.size(-1);
  const Tensor out = empty(shape, a);
  multiply_stacks(out, for_blas(a), for_blas(b), /*adds=*/false);
  if (c) multiply_stacks(out, for_blas(*c), for_blas(*d), /*adds=*/true);
  return out;
}

// Return where the run of each group starts, and the last one ends, once the matrices of `x` are joined.
inline std::vector<Int> run_starts(const Tensor& sizes, Int n_groups, const Tensor& x) {
  STD_TORCH_CHECK(x.dim() == 2 || x.dim() == 3, "a grouped product takes two or three axes");
  const Tensor counts = as_indices(sizes);
  const Int* count = counts.const_data_ptr<Int>();
  const Int n_counts = counts.numel();
  const Int joined_rows_per_row = x.dim() == 3 ? x.size(1) : 1;
  const Int counts_per_group = n_counts / n_groups;
  std::vector<Int> starts(n_groups + 1);
  Int total = 0;
  for (Int i = 0; i < n_counts; ++i) {
    total += count[i] * joined_rows_per_row;
    starts[i / counts_per_group + 1] = total;
  }
  STD_TORCH_CHECK(total == x.size(0) * joined_rows_per_row, "the groups do not add up to the rows");
  return starts;
}

inline Tensor grouped_matmul(Tensor x, Tensor w, Tensor sizes, bool transposed) {
  const auto starts = run_starts(sizes, w.size(0), x);
  const Tensor rows = joined_for_blas(x);
  const Tensor weights = for_blas(w);
  Shape shape = shape_of(x);
  shape.back() = w.size(transposed ? 1 : 2);
  const Tensor out = empty(shape, x);
  with_float_type(out, [&](auto zero) {
    using T = decltype(zero);
    const Matrix<T> result = Stack<T>(out).joined();
    const Matrix<T> left = Stack<T>(rows).joined();
    const Stack<T> right(weights);
    const auto product_at = [&](Int group) {
      const Product<T> whole{result, left, transposed ? right[group].transposed() : right[group], false};
      return whole.slice(Axis::kRows, starts[group], starts[group + 1]);
    };
    multiply_all(w.size(0), product_at, get_num_threads());
  });
  return out;
}

// Sum the outer products of the rows of `x` and `y` over each group's run, into `out` or onto it.
inline void sum_outer_products(const Tensor& out, const Tensor& x, const Tensor& y, const Tensor& sizes, bool adds) {
  const auto starts = run_starts(sizes, out.size(0), x);
  const Tensor x_rows = joined_for_blas(x);
  const Tensor y_rows = joined_for_blas(y);
  with_float_type(out, [&](auto zero) {
    using T = decltype(zero);
    const Stack<T> results(out);
    const Matrix<T> left = Stack<T>(x_rows).joined();
    const Matrix<T> right = Stack<T>(y_rows).joined();
    const auto product_at = [&](Int group) {
      const Int begin = starts[group], end = starts[group + 1];
      return Product<T>{results[group], left.row_range(begin, end).transposed(), right.row_range(begin, end), adds};
    };
    multiply_all(out.size(0), product_at, get_num_threads());
  });
}

inline Tensor grouped_outer(Tensor x, Tensor y, Tensor sizes, Int n_groups, OptionalTensor z, OptionalTensor w) {
  const Tensor out = empty({n_groups, x.size(-1), y.size(-1)}, x);
  sum_outer_products(out, x, y, sizes, /*adds=*/false);
  if (z) sum_outer_products(out, *z, *w, sizes, /*adds=*/true);
  return out;
}

// Add each row of `values` to the row of `out` that `index` names. The rows of `out` are contiguous.
//
// Each thread owns a range of the rows of `out` and reads the whole index. So every sum has the order of the
// index, whatever the number of threads.
template <class T>
void add_rows(const Matrix<T>& out, const Int* index, const Matrix<T>& values) {
  // With narrower rows, reading the index is most of the work, and threads gain nothing.
  const bool is_worth_sharing = values.columns >= 16 && values.rows * values.columns > kWorkPerThread;
  const Int parts = is_worth_sharing ? get_num_threads() : 1;
#pragma omp parallel for schedule(static) num_threads(parts) if (parts > 1)
  for (Int part = 0; part < parts; ++part) {
    const Int begin = out.rows * part / parts;
    const Int end = out.rows * (part + 1) / parts;
    const Int columns = values.columns;
    const Int step = values.column_stride;
    for (Int row = 0; row < values.rows; ++row) {
      if (index[row] < begin || index[row] >= end) continue;
      T* __restrict sum = out.at(index[row], 0);
      const T* __restrict term = values.at(row, 0);
      if (step == 1 && columns >= 8) {
#pragma omp simd
        for (Int column = 0; column < columns; ++column) sum[column] += term[column];
      } else {
        for (Int column = 0; column < columns; ++column) sum[column] += term[column * step];
      }
    }
  }
}

inline Tensor index_add(Tensor base, Tensor index, Tensor values) {
  STD_TORCH_CHECK(index.dim() == 1, "a scatter takes an index of one axis");
  const Tensor indices = as_indices(index);
  const Int* places = indices.const_data_ptr<Int>();
  const Int count = indices.numel();
  const Int n_rows = base.size(0);
  bool is_outside = false;
#pragma omp simd reduction(| : is_outside)
  for (Int i = 0; i < count; ++i) is_outside |= uint64_t(places[i]) >= uint64_t(n_rows);
  STD_TORCH_CHECK(!is_outside, "an index of a scatter is out of range");

  Shape shape = shape_of(base);
  const Tensor out = copy_into(empty(shape, base), base);
  if (out.numel() == 0) return out;
  shape[0] = count;
  const bool has_full_form = shape_of(values) == shape && values.scalar_type() == base.scalar_type();
  const bool is_matrix = has_full_form && (values.dim() <= 2 || values.is_contiguous());
  const Tensor terms = is_matrix ? values : copy_into(empty(shape, base), values);
  with_any_type(out, [&](auto zero) {
    using T = decltype(zero);
    const Int width = out.numel() / n_rows;
    const Int step = terms.dim() == 2 ? terms.stride(1) : 1;
    add_rows<T>({static_cast<T*>(out.data_ptr()), n_rows, width, width, 1}, places,
                {static_cast<T*>(terms.data_ptr()), count, width, terms.stride(0), step});
  });
  return out;
}

// Call `kernel` for each row of the table's operands, in parallel.
template <class Kernel>
void for_series_rows(const Tensor& edges, const Tensor& series, const Tensor& u, Kernel kernel) {
  const Int points = series.size(2);
  STD_TORCH_CHECK(points % kBlock == 0 && points >= 2 * kBlock, "a series has a multiple of 8 points, from 16");
  const bool is_worth_sharing = edges.numel() * points > 2 * kWorkPerThread;
  with_float_type(u, [&](auto zero) {
    using T = decltype(zero);
    const Stack<T> edge_rows(edges), series_rows(series);
    const Matrix<T> u_rows = Stack<T>(u)[0];
#pragma omp parallel for schedule(static) if (is_worth_sharing)
    for (Int i = 0; i < u_rows.rows; ++i) {
      kernel(SeriesRow<T>{edge_rows[i], series_rows[i], u_rows.row_range(i, i + 1)});
    }
  });
}

inline Tensor project_rows(Tensor edges, Tensor u, Tensor orders) {
  const Tensor out = empty({edges.size(0), edges.size(1), kBlock * orders.size(0)}, edges);
  for_series_rows(edges, out, u, [](const auto& row) { project(row); });
  return out;
}

inline Tensor evaluate_rows(Tensor series, Tensor u, Tensor /*orders*/) {
  const Tensor out = empty({series.size(0), series.size(1), u.size(1)}, series);
  for_series_rows(out, as_contiguous(series), u, [](const auto& row) { evaluate(row); });
  return out;
}

}  // namespace dptrain
