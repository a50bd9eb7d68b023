// One thread's matrix product, for operands of any strides.
//
// A model's products are narrow: thousands of rows by 4 to 240 columns. A BLAS copies both operands into
// blocks first, which at these widths costs as much as the arithmetic. Here the long operand is read where
// it lies.
#pragma once
#include <vector>

#include "simd.h"

namespace dptrain {

template <class T>
struct Matrix {
  T* data;
  Int row_step, column_step;

  T* at(Int row, Int column) const { return data + row * row_step + column * column_step; }
  Matrix from(Int row, Int column) const { return {at(row, column), row_step, column_step}; }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

template <class T>
struct Term {
  Matrix<T> a, b;
  Int depth;
};

// out (rows, columns) = the sum of a b over the terms. An unused term has depth 0.
template <class T>
struct Product {
  Matrix<T> out;
  Int rows, columns;
  Term<T> terms[2];

  Int depth() const { return terms[0].depth + terms[1].depth; }
  Int work() const { return rows * columns * depth(); }

  Product transposed() const {
    auto flip = [](const Term<T>& t) { return Term<T>{t.b.transposed(), t.a.transposed(), t.depth}; };
    return {out.transposed(), columns, rows, {flip(terms[0]), flip(terms[1])}};
  }

  // The share of the sum from `first` to `last`, counting through both terms.
  Product over_depth(Int first, Int last) const {
    Product part = *this;
    for (Term<T>& t : part.terms) {
      Int begin = std::clamp<Int>(first, 0, t.depth), end = std::clamp<Int>(last, 0, t.depth);
      first -= t.depth, last -= t.depth;
      t = {t.a.from(0, begin), t.b.from(begin, 0), end - begin};
    }
    return part;
  }

  Product block(Int row, Int n_rows, Int column, Int n_columns) const {
    Product part = {out.from(row, column), n_rows, n_columns, {terms[0], terms[1]}};
    for (Term<T>& t : part.terms) t = {t.a.from(row, 0), t.b.from(0, column), t.depth};
    return part;
  }
};

// A tile of sums stays in registers, a strip of a in the first cache and a block of b in the second.
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int tile_rows(int vectors) { return std::min(6, (kRegisters - vectors - 1) / vectors); }
constexpr Int kStripRows = 12, kBlockRows = 96, kBlockDepth = 160, kBlockBytes = 128 << 10;

template <class T, int Rows, int Vectors>
inline void multiply_tile(const Product<T>& p, Int row, Int column, const Vector<T>* b, bool add) {
  Vector<T> sum[Rows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sum[i / Vectors][i % Vectors] = Vector<T>{};
#pragma GCC unroll 1
  for (const Term<T>& t : p.terms) {
    const T* a = t.a.at(row, 0);
    const Int row_step = t.a.row_step, step = t.a.column_step;
    for (Int k = t.depth; k > 0; --k, a += step, b += Vectors) {
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) sum[i][j] += a[i * row_step] * b[j];
      }
    }
  }
  const Matrix<T> out = p.out.from(row, column);
  if (out.column_step == 1 && p.columns - column >= Vectors * kLanes<T>) {
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        T* to = out.data + i * out.row_step + j * kLanes<T>;
        store(to, add ? sum[i][j] + load(to) : sum[i][j]);
      }
    }
    return;
  }
  T spilled[Rows][Vectors * kLanes<T>];
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) store(&spilled[i][j * kLanes<T>], sum[i][j]);
  }
  const Int count = std::min(p.columns - column, Vectors * kLanes<T>);
  for (int i = 0; i < Rows; ++i) {
    for (Int j = 0; j < count; ++j) *out.at(i, j) = add ? *out.at(i, j) + spilled[i][j] : spilled[i][j];
  }
}

template <class T, int Vectors, int Rows = tile_rows(Vectors)>
void multiply_tiles(const Product<T>& p, Int row, Int column, const Vector<T>* b, bool add) {
  for (; row + Rows <= p.rows; row += Rows) multiply_tile<T, Rows, Vectors>(p, row, column, b, add);
  if constexpr (Rows > 1) {
    if (row < p.rows) multiply_tiles<T, Vectors, Rows - 1>(p, row, column, b, add);
  }
}

template <class T, int Vectors = kTileVectors>
void multiply_panel(const Product<T>& p, Int column, Int vectors, const Vector<T>* b, bool add) {
  if (vectors == Vectors) return multiply_tiles<T, Vectors>(p, 0, column, b, add);
  if constexpr (Vectors > 1) multiply_panel<T, Vectors - 1>(p, column, vectors, b, add);
}

// Call `visit(column, vectors)` for each panel of b.
template <class T, class Visit>
void for_panels(Int columns, Visit visit) {
  for (Int first = 0, left = ceil_div(columns, kLanes<T>); left > 0;) {
    Int vectors = std::min<Int>(left, kTileVectors);
    visit(first * kLanes<T>, vectors);
    first += vectors, left -= vectors;
  }
}

// Copy b so that each panel is contiguous, 8 rows at a time in order to read it nearly in sequence.
template <class T>
void pack_b(const Product<T>& p, Vector<T>* packed) {
  Int done = 0;
  for (const Term<T>& t : p.terms) {
    const Int at_once = t.b.column_step == 1 ? 8 : kBlockDepth;
    for (Int first = 0; first < t.depth; first += at_once) {
      const Int last = std::min(first + at_once, t.depth);
      for_panels<T>(p.columns, [&](Int column, Int vectors) {
        Vector<T>* panel = packed + column / kLanes<T> * p.depth() + done * vectors;
        for (Int j = 0; j < vectors; ++j, column += kLanes<T>) {
          const Matrix<T> b = t.b.from(0, column);
          const Int count = p.columns - column;
          if (count >= kLanes<T>) {
            for (Int k = first; k < last; ++k) panel[k * vectors + j] = load(b.at(k, 0), b.column_step, kLanes<T>);
          } else {
            for (Int k = first; k < last; ++k) panel[k * vectors + j] = load(b.at(k, 0), b.column_step, count);
          }
        }
      });
    }
    done += t.depth;
  }
}

// The columns of a transposed a often lie a power of two apart, and would evict each other from the cache.
template <class T>
void pack_strip(Product<T>& strip, T* packed) {
  for (Term<T>& t : strip.terms) {
    if (t.a.row_step != 1 || strip.rows != kStripRows) continue;
    for (Int k = 0; k < t.depth; ++k) std::memcpy(packed + k * kStripRows, t.a.at(0, k), kStripRows * sizeof(T));
    t.a = {packed, 1, kStripRows};
    packed += t.depth * kStripRows;
  }
}

// Asks the memory for some matrices, a few cache lines at a time.
class Prefetch {
 public:
  template <class T>
  void add(Matrix<T> m, Int rows, Int columns) {
    if (m.column_step != 1) m = m.transposed(), std::swap(rows, columns);
    if (m.column_step != 1 || rows * columns == 0) return;
    if (m.row_step == columns) columns *= rows, rows = 1;
    const Int size = sizeof(T);
    areas_[count_++] = {reinterpret_cast<const char*>(m.data), rows, columns * size, m.row_step * size};
    lines += rows * ceil_div(columns * size, kLine);
  }

  void advance(Int n) {
    while (n > 0 && current_ < count_) {
      Area& area = areas_[current_];
      for (; n > 0 && offset_ < area.length; --n, offset_ += kLine) __builtin_prefetch(area.row + offset_, 0, 2);
      if (offset_ >= area.length) offset_ = 0, area.row += area.step, current_ += --area.rows == 0;
    }
  }

  Int lines = 0;

 private:
  static constexpr Int kLine = 64;
  struct Area {
    const char* row;
    Int rows, length, step;
  } areas_[5];
  Int count_ = 0, current_ = 0, offset_ = 0;
};

// Roughly in cycles: the arithmetic, copying b, and storing the result.
template <class T>
double cost(const Product<T>& p) {
  const double vectors = ceil_div(p.columns, kLanes<T>), depth = p.depth();
  const Term<T>& t = p.terms[p.terms[0].depth == 0];
  return p.rows * depth * std::max(vectors, 1.5) / 2 + depth * (t.b.column_step == 1 ? vectors : p.columns) +
         (p.out.column_step == 1 ? 0 : 2.0 * p.rows * p.columns * ceil_div(p.depth(), kBlockDepth));
}

// Does products block by block, one block late, so that the memory can fetch the next one meanwhile.
template <class T>
class Multiplier {
 public:
  ~Multiplier() { run(Prefetch()); }

  void operator()(Product<T> p) {
    if (cost(p.transposed()) < cost(p)) p = p.transposed();
    // Whole rows of b if they fit, so that a is read once.
    constexpr Int numbers = kBlockBytes / sizeof(T);
    const Int padded = ceil_div(std::max<Int>(p.columns, 1), kLanes<T>) * kLanes<T>;
    const Int passes = std::max<Int>(1, ceil_div(p.depth(), std::clamp<Int>(numbers / padded, 64, kBlockDepth)));
    const Int depth = std::max<Int>(1, ceil_div(p.depth(), passes));
    const Int width = numbers / depth / kLanes<T> * kLanes<T>;
    for (Int column = 0; column < p.columns; column += width) {
      for (Int pass = 0; pass < passes; ++pass) {
        const Product<T> part = p.over_depth(pass * depth, (pass + 1) * depth);
        const Int columns = std::min(width, p.columns - column);
        for (Int row = 0; row < p.rows; row += kBlockRows) {
          queue({part.block(row, std::min(kBlockRows, p.rows - row), column, columns), pass > 0, row == 0});
        }
      }
    }
  }

 private:
  struct Block {
    Product<T> p;
    bool add, new_b;
  } waiting_ = {};

  void queue(const Block& next) {
    Prefetch ahead;
    for (const Term<T>& t : next.p.terms) {
      if (next.new_b) ahead.add(t.b, t.depth, next.p.columns);
      ahead.add(t.a, next.p.rows, t.depth);
    }
    if (!next.add) ahead.add(next.p.out, next.p.rows, next.p.columns);
    run(ahead);
    waiting_ = next;
  }

  void run(Prefetch ahead) {
    thread_local std::vector<Vector<T>> buffer(kBlockBytes / kVectorBytes);
    const Product<T>& p = waiting_.p;
    if (p.rows == 0) return;
    Vector<T>* b = buffer.data();
    T a[kStripRows * kBlockDepth];
    if (waiting_.new_b) pack_b(p, b);
    const Int panels = ceil_div(p.columns, kTileVectors * kLanes<T>);
    const Int share = ceil_div(ahead.lines, panels * ceil_div(p.rows, kStripRows));
    for (Int row = 0; row < p.rows; row += kStripRows) {
      Product<T> strip = p.block(row, std::min(kStripRows, p.rows - row), 0, p.columns);
      if (panels > 4) pack_strip(strip, a);
      for_panels<T>(p.columns, [&](Int column, Int vectors) {
        ahead.advance(share);
        multiply_panel(strip, column, vectors, b + column / kLanes<T> * p.depth(), waiting_.add);
      });
    }
  }
};

}  // namespace dptrain
