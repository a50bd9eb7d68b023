// Sharing matrix products among threads. The order of each sum depends on the shapes and the thread count
// alone, so a run repeats bit for bit.
#pragma once
#include <memory>

#include "product.h"

namespace dptrain {

// Cut the longest axis again and again. Cutting the depth needs partial sums, so it counts as shorter.
struct Cuts {
  Int rows = 1, columns = 1, depth = 1;

  template <class T>
  Cuts(const Product<T>& p, Int pieces) {
    for (Int factor = pieces; pieces > 1; --factor) {
      bool prime = factor > 1;
      for (Int d = 2; d * d <= factor; ++d) prime &= factor % d != 0;
      for (; prime && pieces % factor == 0; pieces /= factor) {
        const Int m = p.rows / rows, n = p.columns / columns, k = p.depth() / depth / 4;
        (k > std::max(m, n) ? depth : m >= n ? rows : columns) *= factor;
      }
    }
  }
};

template <class T>
void multiply_shared(const Product<T>& p, int available) {
  const int threads = threads_for(p.work(), available);
  if (threads == 1) return Multiplier<T>()(p);
  const Cuts cuts(p, threads);
  const Int height = ceil_div(p.rows, cuts.rows), size = p.rows * p.columns;
  const Int width = ceil_div(p.columns, cuts.columns * kLanes<T>) * kLanes<T>;
  const std::unique_ptr<T[]> partial(new T[(cuts.depth - 1) * size]);
  // The team keeps its full size: libgomp ends the spare threads of a smaller one, and starts them again.
#pragma omp parallel num_threads(available)
  {
#pragma omp for schedule(static)
    for (Int piece = 0; piece < threads; ++piece) {
      const Int layer = piece / (cuts.rows * cuts.columns);
      const Int row = piece / cuts.columns % cuts.rows * height, column = piece % cuts.columns * width;
      Product<T> part = p.over_depth(p.depth() * layer / cuts.depth, p.depth() * (layer + 1) / cuts.depth);
      if (layer > 0) part.out = {partial.get() + (layer - 1) * size, p.columns, 1};
      if (row < p.rows && column < p.columns) {
        Multiplier<T>()(part.block(row, std::min(height, p.rows - row), column, std::min(width, p.columns - column)));
      }
    }
    if (cuts.depth > 1) {
#pragma omp for schedule(static) nowait
      for (Int row = 0; row < p.rows; ++row) {
        for (Int layer = 0; layer < cuts.depth - 1; ++layer) {
          const T* from = partial.get() + layer * size + row * p.columns;
          for (Int column = 0; column < p.columns; ++column) *p.out.at(row, column) += from[column];
        }
      }
    }
  }
}

// `product(i)` for i below `count`. Small ones get a thread each; large ones are shared, one after another.
template <class T, class Products>
void multiply_all(Int count, Products product, int available) {
  Int total = 0;
  for (Int i = 0; i < count; ++i) total += product(i).work() + 1000;
  const Int large = std::max(total / (8 * available), 2 * kWorkPerThread);
  Int small = 0;
  for (Int i = 0; i < count; ++i) {
    if (product(i).work() > large) {
      multiply_shared(product(i), available);
    } else {
      small += product(i).work() + 1000;
    }
  }
#pragma omp parallel num_threads(available) if (small > 2 * kWorkPerThread)
  {
    Multiplier<T> multiply;
#pragma omp for schedule(static) nowait
    for (Int i = 0; i < count; ++i) {
      if (product(i).work() <= large) multiply(product(i));
    }
  }
}

}  // namespace dptrain
