// The micro-kernels: every multiplication of GEMM and of a dense convolution happens here.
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
// At most one of the steps is a table. Rows of `b` are read in whole vectors.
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
  Upcoming upcoming[2] = {};
};

// Moves an operand on by `count` steps.
template <class Operand>
void skip_steps(Operand& operand, Index count) {
  if (operand.steps.table) {
    operand.steps.table += count;
  } else {
    operand.data += count * operand.steps.stride;
  }
}

void multiply(const Product& product);

// The same in runs of `run` steps, each summed from zero. That keeps `b` in cache and long sums accurate.
void multiply_in_runs(Product product, Index run);

// c[i * c_row + j * c_column] += sum over k of a[a_rows[i] + k] * b[b_rows[j] + k], with vectors along k.
struct Dots {
  Index rows, columns, depth;
  const T* a;
  Offsets a_rows;
  const T* b;
  Offsets b_rows;
  T* c;
  Index c_row, c_column;
};

void add_dots(const Dots& dots);

}  // namespace convolt::CONVOLT_TARGET
