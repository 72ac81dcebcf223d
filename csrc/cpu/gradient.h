// What all methods share of a weight gradient: the tasks, and the partial sums added in a fixed order.
#pragma once

#include <atomic>

#include "core/plan.h"
#include "core/scratch.h"
#include "cpu/simd.h"

namespace convolt::CONVOLT_TARGET {

class GradientSum {
 public:
  // One task's work on some blocks, whose gradient it sums from zero and hands over.
  struct Round {
    GradientSum& sum;
    Index part;
    bool first;
    Range blocks;
    Channels channels;

    // The output channels of `filters` are adjacent, and count over all groups.
    void add_filters(const View<const T>& filters, Index first_out, Index first_in) const;

    // Adds the sums over the pixels of a block of `grad_y` to the bias
    // gradient, unless that is another task's.
    void add_bias(const View<const T>& grad_y, Index first_out) const;
  };

  GradientSum(const WeightGrad<T>& problem, const Plan& plan);

  // Runs every round and writes the gradients. Returns the sum of the squares of the weight gradient for
  // Winograd's guard. Of the other methods it says only whether that is finite.
  double run(void (*round)(const Round&));

  const WeightGrad<T>& problem;
  const Plan& plan;
  std::atomic<double> expected_energy = 0;  // what that sum would be if the data were unrelated

 private:
  void write(const View<const T>& filters, Index first_out, Index first_in);
  View<T> partial(Index part) const;

  const Index out_channels_;
  const bool buffered_;
  Scratch<T> partials_;
  Scratch<double> biases_;
  std::atomic<double> energy_ = 0;
};

bool is_finite(const View<const T>& array);

// In doubles, so that the order of the terms is all but irrelevant, and no float overflows or underflows.
double sum_of_squares(const View<const T>& array);

void channel_sum(const View<const T>& x, T* sums);

}  // namespace convolt::CONVOLT_TARGET
