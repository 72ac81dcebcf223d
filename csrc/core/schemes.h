// Winograd's algorithms F(m, r) in one dimension, derived at compile time from their points:
//
//   y = A^T [(G g) * (B^T d)]      m outputs of r taps from m + r - 1 products
//
// For a point p, row p of G is (1, p, p^2, ...), row p of B^T holds the coefficients of the polynomial
// L(x) that is zero at every other finite point, and row p of A is (1, p, p^2, ...) / L(p). Rows go in the
// order +p, -p for each pair, then 0 if the count is even, then infinity. The row of -p is that of p with its
// odd columns negated.
#pragma once

#include <algorithm>
#include <array>

namespace convolt {

constexpr int kMaxPoints = 8;
constexpr int kMaxSchemeTaps = 5;

// These schemes mix small integers inexactly. Layers of fewer channels have core/row_pairs.h.
constexpr int kFewestChannels = 8;

using SchemeMatrix = std::array<std::array<double, kMaxPoints>, kMaxPoints>;

struct Scheme {
  int outputs, taps, points;
  SchemeMatrix input{}, filter{}, output{};  // B^T, G and A

  // Output i gets rounding noise of variance sum_a spread[a][i] * d[a]^2, in units in which a direct
  // sum gets sum_t d[i + t]^2.
  SchemeMatrix spread{};

  // On even data: the noise variance of the worst output, and of the worst
  // tap's gradient, over a direct sum's.
  double noise = 0, gradient_noise = 0;

  constexpr Scheme(int m = 1, int r = 1) : outputs(m), taps(r), points(m + r - 1) {
    derive_matrices();
    derive_noise();
  }

 private:
  constexpr double point(int row) const {
    // For each count of points, the pairs that give the least noise, from a search over eighths.
    constexpr double kPairs[][3] = {
        {1}, {3. / 8, 5. / 4}, {5. / 8, 3. / 2}, {1. / 4, 7. / 8, 7. / 4}, {.5, 1, 2}};
    if (row / 2 >= (points - 1) / 2) return 0;
    return kPairs[points - 4][row / 2] * (row % 2 ? -1 : 1);
  }

  constexpr void derive_matrices() {
    const int infinity = points - 1;
    for (int row = 0; row < points; row++) {
      auto& polynomial = input[row];
      polynomial[0] = 1;
      double value = 1, power = 1;
      for (int other = 0; other < infinity; other++) {
        if (other == row) continue;
        for (int i = infinity; i >= 0; i--)
          polynomial[i] = (i ? polynomial[i - 1] : 0) - point(other) * polynomial[i];
        value *= point(row) - point(other);
      }
      for (int i = 0; row < infinity && i < points; i++, power *= point(row)) {
        if (i < outputs) output[row][i] = power / value;
        if (i < taps) filter[row][i] = power;
      }
    }
    output[infinity][outputs - 1] = filter[infinity][taps - 1] = 1;
    for (int row = 1; row < infinity; row += 2) {
      for (int i = 0; i < points; i++) {
        input[row][i] = input[row - 1][i] * (i % 2 ? -1 : 1);
        output[row][i] = output[row - 1][i] * (i % 2 ? -1 : 1);
      }
    }
  }

  constexpr void derive_noise() {
    const auto norm = [](const auto& row) {
      double sum = 0;
      for (double x : row) sum += x * x;
      return sum;
    };
    for (int i = 0; i < points; i++) {
      double forward = 0, backward = 0;
      for (int e = 0; e < points; e++) {
        const double weight = output[e][i] * output[e][i] * norm(filter[e]);
        for (int a = 0; a < points; a++) spread[a][i] += weight * input[e][a] * input[e][a];
        forward += weight * norm(input[e]);
        backward += filter[e][i] * filter[e][i] * norm(output[e]) * norm(input[e]);
      }
      noise = std::max(noise, forward / taps);
      gradient_noise = std::max(gradient_noise, backward / outputs);
    }
  }
};

// F(1, 1) leaves its axis as it is.
inline constexpr Scheme kSchemes[] = {
    {1, 1},                                  //
    {3, 2}, {4, 2}, {5, 2}, {6, 2}, {7, 2},  //
    {2, 3}, {3, 3}, {4, 3}, {5, 3}, {6, 3},  //
    {3, 4}, {4, 4}, {5, 4},                  //
    {2, 5}, {3, 5}, {4, 5},
};
constexpr int kSchemeCount = std::size(kSchemes);

}  // namespace convolt
