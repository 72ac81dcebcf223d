// Matrix products whose operands are read in place from arrays of any shape: GEMM, and convolution as
// implicit GEMM.
#pragma once

#include "core/problem.h"
#include "cuda/indexing.cuh"
#include "cuda/launch.cuh"

namespace convolt::cuda {

// Element (i, k) is the sum of the cells `outer[i]` and `depth[k]`, and zero where that lies outside the
// image.
struct Operand {
  const float* data;
  Dimension outer, depth;
  Index batch_stride = 0;
  unsigned height = 1, width = 1;
};

// A value for each column, or each row, of each batch.
struct Bias {
  const float* data = nullptr;
  bool by_rows = false;
};

struct Result {
  float* data;
  Dimension rows, columns;
  Index batch_stride = 0;
  Bias bias = {};
  float alpha = 1, beta = 0;
};

// c[i, j] = alpha * (the sum over k of a[i, k] * b[j, k]) + beta * c[i, j] + bias, for each of `batches`.
struct Product {
  Operand a, b;
  Result c;
  Index batches = 1;
};

void multiply(const Queue& queue, Product product);

}  // namespace convolt::cuda
