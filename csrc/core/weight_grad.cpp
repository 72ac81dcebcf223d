// The weight gradient.
#include "core/conv.h"
#include "core/phases.h"
#include "core/simplify.h"
#include "core/unfolded.h"

namespace convolt {
namespace {

// A weight gradient in the form that is quickest to compute, and its plan.
template <class T>
struct GradientJob {
  WeightGrad<T> problem;
  Plan plan;

  GradientJob(WeightGrad<T> p, Algorithm algorithm) {
    if (algorithm != Algorithm::kPlain) {
      p.grad_weight = drop_dead_taps(p, p.grad_weight);
      fold_window(p, p.x, p.grad_weight);
      lengthen_rows(p, p.x, p.grad_y, p.grad_weight);
    }
    problem = p;
    Layouts all = layouts(p.x, p.grad_y);
    all.adjacent_outputs = p.grad_weight.stride[kN] == 1;
    all.filter_run = filter_run(Filters<T>::of(p.grad_weight, p.groups), p.groups);
    plan = Planner{p, all, kernels<T>().machine, true}.choose(algorithm);
  }

  // Returns whether the result is finite.
  bool run() const {
    const Verdict verdict = kernels<T>().weight_grad(problem, plan);
    return verdict == Verdict::kNoisy ? GradientJob(problem, Algorithm::kDirect).run()
                                      : verdict == Verdict::kSound;
  }
};

// The phases of the input gradient have the same weight gradient, with `x` and `grad_y` in each other's
// place. With few outputs that fills the vectors better. Returns no jobs unless they take fewer than
// `cycles`.
template <class T>
std::vector<GradientJob<T>> swapped_jobs(const WeightGrad<T>& p, Algorithm algorithm, double cycles) {
  constexpr double kWorthPlanning = 10'000;  // cycles
  const bool few_outputs = p.out_channels < std::min(p.in_channels, kernels<T>().machine.panel);
  if (p.groups > 1 || !few_outputs || cycles < kWorthPlanning) return {};
  // Each phase would pick its cells out of all the planes.
  if (planar(p.x) && p.columns.stride > 1) return {};
  constexpr double kPlaneSum = 100;  // cycles to start the bias gradient of a plane
  if (planar(p.grad_y)) cycles -= kPlaneSum * double(p.out_channels);
  std::vector<GradientJob<T>> jobs;
  for (const Phase& row : phases(p.rows)) {
    for (const Phase& column : phases(p.columns)) {
      const ConvShape shape{p.images, 1, p.out_channels, p.in_channels, row.axis, column.axis};
      jobs.emplace_back(WeightGrad<T>{shape, p.grad_y, phase_cells(p.x, p, row, column),
                                      phase_taps(p.grad_weight, row, column), nullptr},
                        algorithm);
      cycles -= jobs.back().plan.cycles;
      if (cycles < 0) return {};
    }
  }
  return jobs;
}

}  // namespace

template <class T>
void Convolution<T>::weight_grad(View<const T> x, View<const T> grad_y, View<T> grad_weight,
                                 T* grad_bias) const {
  const Kernels<T>& cpu = kernels<T>();
  const WeightGrad<T> given{shape(x.size, grad_y.size), x, grad_y, grad_weight, grad_bias};
  const auto clear = [&] { cpu.copy(by_channel<T>(nullptr, grad_weight.size), grad_weight, false); };
  if (!grad_y.count() || !grad_weight.count()) {
    if (grad_weight.count()) clear();
    if (grad_bias) cpu.channel_sum(grad_y, grad_bias);
    return;
  }
  const Index few_pixels = std::min({given.out_channels / 4, 8 * cpu.machine.lanes, Index(64)});
  if (algorithm != Algorithm::kWinograd && Unfolded<T>::suits(given, grad_weight, few_pixels)) {
    if (grad_bias) cpu.channel_sum(grad_y, grad_bias);
    return Unfolded<T>(given, grad_y).weight_grad(x, grad_weight);
  }
  const Algorithm allowed = permitted(algorithm, given);
  std::vector<GradientJob<T>> jobs{{given, allowed}};
  // Multiplying the padding may cost less than writing the few other taps between zeros.
  if (jobs[0].problem.weights() < given.weights() && algorithm != Algorithm::kWinograd) {
    if (const GradientJob plain(given, Algorithm::kPlain); plain.plan.cycles < jobs[0].plan.cycles)
      jobs = {plain};
  }
  bool finite = true;
  if (auto swapped = swapped_jobs(jobs[0].problem, allowed, jobs[0].plan.cycles); !swapped.empty()) {
    jobs = std::move(swapped);
    // A gradient that is not finite has to show, even where its window holds nothing but padding.
    if (grad_bias) cpu.channel_sum(grad_y, grad_bias);
    finite = cpu.all_finite(grad_y);
  }
  Index written = 0;
  for (const GradientJob<T>& job : jobs) written += job.problem.weights();
  if (written < given.weights()) clear();
  for (const GradientJob<T>& job : jobs) finite = finite && job.run();
  if (!finite) GradientJob(given, Algorithm::kPlain).run();
}

template void Convolution<float>::weight_grad(View<const float>, View<const float>, View<float>,
                                              float*) const;
template void Convolution<double>::weight_grad(View<const double>, View<const double>, View<double>,
                                               double*) const;

}  // namespace convolt
