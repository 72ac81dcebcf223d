// The micro-kernels of GEMM and of the dense convolutions.
#pragma once

#include "cpu/simd.h"

namespace convolt::CONVOLT_TARGET {

// Where item i lies: evenly spaced, or as a table says. Tables turn a product into a convolution.
struct Offsets {
  Index stride = 0;
  const Index* table = nullptr;

  Offsets() = default;
  Offsets(Index spacing) : stride(spacing) {}
  Offsets(const Index* offsets) : table(offsets) {}
  Index operator[](Index i) const { return table ? table[i] : i * stride; }
};

// Memory that the next product reads, to be fetched a little at each step of this one.
struct Upcoming {
  const T* data = nullptr;
  Index count = 0;
  Index stride = 0;  // unless 0, there are `count` elements for each step of the product, and this far apart

  // What to fetch during some of the `all` steps.
  Upcoming part(Range steps, Index all) const {
    if (stride) return {data + steps.first * stride, count, stride};
    return {data + count * steps.first / all, ceil_div(count * steps.count, all)};
  }
};

// c[c.rows[i] + j] = alpha * sum over k of a[a.rows[i] + a.steps[k]] * b[b.steps[k] + j] + beta * c + bias.
// At most one of the steps is a table. Rows of `b` are read in whole vectors. No size is 0.
struct Product {
  struct Left {
    const T* data;
    Offsets rows, steps;
  };
  struct Right {
    const T* data;
    Offsets steps;
    Index panel = kPanel;  // from each kPanel columns to the next
  };
  struct Result {
    T* data;
    Offsets rows;
    Index ahead = 0;  // unless 0, each tile fetches the results that lie this much further
  };

  Index rows, columns, depth;
  Left a;
  Right b;
  Result c;
  T alpha = 1, beta = 0;
  const T *column_bias = nullptr, *row_bias = nullptr;
  bool relu = false;
  bool in_pairs = false;   // one vector of columns may take two steps at a time, which changes bits
  bool twin_rows = false;  // each odd row of `a` starts one element after the row before it
  Upcoming upcoming[2] = {};
};

// Moves an operand on by `count` steps.
inline void skip(const T*& data, Offsets& steps, Index count) {
  if (steps.table) {
    steps.table += count;
  } else {
    data += count * steps.stride;
  }
}

template <class Operand>
void skip_steps(Operand& operand, Index count) {
  skip(operand.data, operand.steps, count);
}

void multiply(const Product& product);

// The same in runs of `run` steps, each summed from zero. That keeps `b` in cache and long sums accurate.
void multiply_in_runs(Product product, Index run);

// c[c_rows[i] + j * c_column] += sum over r and k of a[a_rows[i] + a_runs[r] + k] * b[b_rows[j] + b_runs[r] +
// k], with vectors along k.
struct Dots {
  Index rows, columns, depth;
  const T* a;
  Offsets a_rows;
  const T* b;
  Offsets b_rows;
  T* c;
  Offsets c_rows;
  Index c_column;
  Index runs = 1;
  Offsets a_runs = {}, b_runs = {};
  bool streams = false;  // whether the rows of `a` come from memory, one after another
};

void add_dots(const Dots& dots);

}  // namespace convolt::CONVOLT_TARGET
