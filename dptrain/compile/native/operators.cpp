// The kernels as torch operators. `operators.py` declares them and says what each computes.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "openblas.h"
#include "series.h"

namespace dptrain {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Call `kernel` with a zero of the tensor's type, which is float64 or float32.
template <class Kernel>
void with_type_of(const Tensor& tensor, Kernel kernel) {
  if (tensor.scalar_type() == at::kDouble) {
    kernel(0.0);
  } else {
    kernel(0.0f);
  }
}

// A tensor of three axes as a stack of matrices, or one of two axes as a stack of one.
template <class T>
class Stack {
 public:
  explicit Stack(const Tensor& tensor)
      : first_{tensor.data_ptr<T>(), tensor.size(-2), tensor.size(-1), tensor.stride(-2), tensor.stride(-1)},
        stride_(tensor.dim() == 3 ? tensor.stride(0) : 0) {}

  Matrix<T> operator[](Int index) const {
    Matrix<T> matrix = first_;
    matrix.data += index * stride_;
    return matrix;
  }

 private:
  Matrix<T> first_;
  Int stride_;
};

// Return the tensor itself if BLAS can read its matrices where they lie, and otherwise a copy.
Tensor for_blas(const Tensor& tensor) {
  const Matrix<char> layout{nullptr, tensor.size(-2), tensor.size(-1), tensor.stride(-2), tensor.stride(-1)};
  return layout.is_row_major() || layout.transposed().is_row_major() ? tensor : tensor.contiguous();
}

// out = a b, or out += a b, for matrices or equal stacks of them.
void multiply_stacks(const Tensor& out, const Tensor& a, const Tensor& b, bool adds) {
  with_type_of(out, [&](auto zero) {
    using T = decltype(zero);
    const Stack<T> results(out), left(a), right(b);
    const auto product_at = [&](Int i) { return Product<T>{results[i], left[i], right[i], adds}; };
    multiply_all(out.dim() == 3 ? out.size(0) : 1, product_at, at::get_num_threads());
  });
}

Tensor matmul(const Tensor& a, const Tensor& b, const OptionalTensor& c, const OptionalTensor& d) {
  auto shape = a.sizes().vec();
  shape.back() = b.size(-1);
  const Tensor out = at::empty(shape, a.options());
  multiply_stacks(out, for_blas(a), for_blas(b), /*adds=*/false);
  if (c) multiply_stacks(out, for_blas(*c), for_blas(*d), /*adds=*/true);
  return out;
}

// Return where the run of each group starts, and the last one ends, once the leading axes of `x` are flattened.
std::vector<Int> run_starts(const Tensor& sizes, Int n_groups, const Tensor& x) {
  const auto size = sizes.accessor<Int, 1>();
  const Int flat_rows_per_row = x.numel() / (x.size(0) * x.size(-1));
  const Int sizes_per_group = size.size(0) / n_groups;
  std::vector<Int> starts(n_groups + 1);
  Int total = 0;
  for (Int i = 0; i < size.size(0); ++i) {
    total += size[i] * flat_rows_per_row;
    starts[i / sizes_per_group + 1] = total;
  }
  TORCH_CHECK(total == x.size(0) * flat_rows_per_row, "the groups do not add up to the rows");
  return starts;
}

Tensor grouped_matmul(const Tensor& x, const Tensor& w, const Tensor& sizes, bool transposed) {
  const Tensor flat_x = for_blas(x.flatten(0, -2));
  const Tensor weights = for_blas(transposed ? w.mT() : w);
  auto shape = x.sizes().vec();
  shape.back() = weights.size(2);
  const Tensor out = at::empty(shape, x.options());
  const auto starts = run_starts(sizes, w.size(0), x);
  with_type_of(out, [&](auto zero) {
    using T = decltype(zero);
    const Matrix<T> result = Stack<T>(out.flatten(0, -2))[0];
    const Matrix<T> left = Stack<T>(flat_x)[0];
    const Stack<T> right(weights);
    const auto product_at = [&](Int group) {
      return Product<T>{result, left, right[group], false}.slice(Axis::kRows, starts[group], starts[group + 1]);
    };
    multiply_all(w.size(0), product_at, at::get_num_threads());
  });
  return out;
}

// Sum the outer products of the rows of `x` and `y` over each group's run, into `out` or onto it.
void sum_outer_products(const Tensor& out, const Tensor& x, const Tensor& y, const Tensor& sizes, bool adds) {
  const Tensor flat_x = for_blas(x.flatten(0, -2));
  const Tensor flat_y = for_blas(y.flatten(0, -2));
  const auto starts = run_starts(sizes, out.size(0), x);
  with_type_of(out, [&](auto zero) {
    using T = decltype(zero);
    const Stack<T> results(out), left(flat_x), right(flat_y);
    const auto product_at = [&](Int group) {
      const Int begin = starts[group], end = starts[group + 1];
      return Product<T>{
          results[group], left[0].row_range(begin, end).transposed(), right[0].row_range(begin, end), adds};
    };
    multiply_all(out.size(0), product_at, at::get_num_threads());
  });
}

Tensor grouped_outer(const Tensor& x, const Tensor& y, const Tensor& sizes, Int n_groups, const OptionalTensor& z,
                     const OptionalTensor& w) {
  const Tensor out = at::empty({n_groups, x.size(-1), y.size(-1)}, x.options());
  sum_outer_products(out, x, y, sizes, /*adds=*/false);
  if (z) sum_outer_products(out, *z, *w, sizes, /*adds=*/true);
  return out;
}

Tensor index_add(const Tensor& base, const Tensor& index, const Tensor& values) {
  auto shape = base.sizes().vec();
  shape[0] = index.size(0);
  // torch's kernel adds whole rows at a time only if all three are contiguous.
  return base.contiguous().index_add(0, index.contiguous(), values.expand(shape).contiguous());
}

// Call `kernel` for each row of the table's operands, in parallel.
template <class Kernel>
void for_series_rows(const Tensor& edges, const Tensor& series, const Tensor& u, Kernel kernel) {
  const Int points = series.size(2);
  TORCH_CHECK(points % kBlock == 0 && points >= 2 * kBlock, "a series has a multiple of 8 points, from 16");
  with_type_of(u, [&](auto zero) {
    using T = decltype(zero);
    const Stack<T> edge_rows(edges), series_rows(series), u_rows(u.unsqueeze(1));
    const Int n_rows = u.size(0);
#pragma omp parallel for schedule(static) if (edges.numel() * points > 2 * kWorkPerThread)
    for (Int i = 0; i < n_rows; ++i) kernel(SeriesRow<T>{edge_rows[i], series_rows[i], u_rows[i]});
  });
}

Tensor project_rows(const Tensor& edges, const Tensor& u, const Tensor& orders) {
  const Tensor out = at::empty({edges.size(0), edges.size(1), kBlock * orders.size(0)}, edges.options());
  for_series_rows(edges, out, u, [](const auto& row) { project(row); });
  return out;
}

Tensor evaluate_rows(const Tensor& series, const Tensor& u, const Tensor&) {
  const Tensor out = at::empty({series.size(0), series.size(1), u.size(1)}, series.options());
  for_series_rows(out, series.contiguous(), u, [](const auto& row) { evaluate(row); });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(dptrain_native, CPU, library) {
  // A process can meet several copies of this library, since each package carries one. The first serves all.
  const auto first = c10::Dispatcher::singleton().findSchemaOrThrow("dptrain_native::matmul", "");
  if (first.hasKernelForDispatchKey(c10::DispatchKey::CPU)) return;
  library.impl("matmul", matmul);
  library.impl("grouped_matmul", grouped_matmul);
  library.impl("grouped_outer", grouped_outer);
  library.impl("index_add", index_add);
  library.impl("project", project_rows);
  library.impl("evaluate", evaluate_rows);
}

}  // namespace dptrain
