// The three passes of a convolution, against its definition.
#include "core/conv.h"
#include "trial.h"

namespace convolt::check {
namespace {

// An axis whose count of outputs follows from the other numbers.
struct Side {
  Index inputs, taps, stride, dilation, before, after;

  Index outputs() const {
    const Index room = inputs + before + after - (taps - 1) * dilation - 1;
    return room < 0 ? 0 : room / stride + 1;
  }
  Index source(Index output, Index tap) const { return output * stride + tap * dilation - before; }
  bool holds(Index input) const { return 0 <= input && input < inputs; }
  bool suits_winograd() const { return taps == 1 || stride == 1 || dilation == 1; }
};

Side random_side(Random& random) {
  Side side;
  side.inputs = random.size(1, random.one_in(8) ? 600 : 64);
  side.taps = random.one_in(10) ? random.size(1, 32) : random.among({1, 1, 2, 3, 3, 3, 3, 4, 5, 7});
  side.stride = random.among({1, 1, 1, 1, 1, 2, 2, 2, 3, int(random.size(1, 9))});
  side.dilation = random.one_in(4) ? random.size(2, 12) : 1;
  const Index reach = (side.taps - 1) * side.dilation;
  side.before = random.among<Index>({0, reach / 2, reach / 2, random.between(0, reach + 6)});
  side.after = random.one_in(4) ? random.between(0, reach + 6) : side.before;
  return side;
}

struct Sizes {
  Index images, groups, in, out;  // channels count within a group
  Side rows, columns;

  Shape x() const { return {images, groups * in, rows.inputs, columns.inputs}; }
  Shape y() const { return {images, groups * out, rows.outputs(), columns.outputs()}; }
  Shape weight() const { return {groups * out, in, rows.taps, columns.taps}; }

  // The products, and the elements that have to be made and compared.
  double cost() const {
    const Index taps = rows.taps * columns.taps, outputs = images * out * rows.outputs() * columns.outputs();
    const Index inputs = images * in * rows.inputs * columns.inputs;
    return double(groups) * (double(outputs) * in * taps + 8. * (inputs + outputs + in * out * taps));
  }
};

Sizes random_sizes(Trial& trial) {
  const auto channels = [&] { return trial.one_in(3) ? 8 * trial.size(1, 40) : trial.size(1, 300); };
  Sizes s{trial.size(1, 40), 1, channels(), channels(), random_side(trial), random_side(trial)};
  if (!trial.one_in(3)) s.columns = s.rows, s.columns.inputs = trial.size(1, 100);
  if (trial.one_in(3)) s.groups = trial.size(2, 100);
  if (s.groups > 1 && trial.one_in(2)) s.in = 1, s.out = trial.among({1, 1, 1, 2, 3});
  if (s.groups > 1 && trial.one_in(5)) s.in = trial.between(1, 9), s.out = trial.between(1, 9);
  if (trial.one_in(6)) *trial.among({&s.in, &s.out}) = trial.between(1, 4);
  double budget = trial.budget();
  if (trial.one_in(300)) {  // arrays that outgrow the caches
    s = {2, 1, 8, 2, {trial.between(520, 540), 2, 2, 1, 0, 1}, {trial.between(520, 540), 3, 2, 1, 1, 1}};
    if (trial.one_in(2))
      s.images = s.in = s.out = 1, s.groups = 16, s.rows.stride = s.columns.stride = trial.between(1, 2);
    budget = INFINITY;
  }
  shrink(trial, {&s.images, &s.images, &s.groups, &s.in, &s.out, &s.rows.inputs, &s.columns.inputs}, budget,
         [&] { return s.cost(); });
  for (Side* side : {&s.rows, &s.columns}) {
    while (!side->outputs()) ++*trial.among({&side->inputs, &side->before, &side->after});
  }
  if (trial.one_in(8)) {  // windows that cover an axis, or the image
    for (Side* side : {&s.rows, &s.columns}) {
      if (!trial.one_in(3)) *side = {side->taps, side->taps, side->stride, 1, 0, 0};
    }
  }
  if (trial.one_in(30)) *trial.among({&s.images, &s.in, &s.out, &s.rows.inputs, &s.columns.inputs}) = 0;
  return s;
}

// Data as networks see it, and data that Winograd's guard must catch.
template <class T>
void season(Trial& trial, const Array<T>& images) {
  if (!images.count()) return;
  if (trial.one_in(4)) images.for_each([](T& value) { value = T(relu(value)); });
  if (trial.one_in(4)) {
    const T factor = trial.among<T>({0, 0, T(1e-6)});
    const Index top = trial.between(0, images.size[kH]), left = trial.between(0, images.size[kW]);
    trial.describe("masked by", factor);
    for_each_cell(images.size, [&](Index n, Index c, Index h, Index w) {
      if (h < top || w > left) images(n, c, h, w) = factor * T(trial.normal());
    });
  }
  if (trial.one_in(6)) {
    trial.describe("outlier");
    images.random_element(trial) = T(std::pow(10, trial.between(2, 30)));
  }
  if (trial.one_in(8)) {
    trial.describe("not finite");
    spoil(trial, images);
  }
}

// The weights are of unit size, so an output's usual size is the root of its window's energy. A window of
// zeros must give exactly the bias.
Exact biased(double sum, double energy, double bias) {
  return {sum + bias, energy == 0 ? 0 : std::sqrt(energy + bias * bias)};
}

Exact plus(Exact result, double term) {
  return {result.value + term, result.size + std::abs(result.value) + std::abs(term)};
}

template <class T>
class Passes {
 public:
  Passes(Trial& trial, const Sizes& s, Algorithm algorithm)
      : trial_(trial),
        s_(s),
        conv_{{s.rows.taps, s.columns.taps, s.rows.stride, s.columns.stride, s.rows.dilation,
               s.columns.dilation, s.rows.before, s.columns.before},
              s.groups,
              algorithm} {}

  void forward() {
    const Array<T> x = images("x", s_.x()), weight = weights();
    const bool even = s_.y()[kH] % 2 == 0 && s_.y()[kW] % 2 == 0;
    const bool pool = even && trial_.one_in(3), adds = !pool && trial_.one_in(4), clamps = trial_.one_in(3);
    const bool has_bias = trial_.one_in(2);
    const Packing packing =
        trial_.among({Packing::kEachCall, Packing::kEachCall, Packing::kAhead, Packing::kAheadCompact});
    const bool channels_last = trial_.one_in(2), foresees_pool = pool && trial_.one_in(2);
    Shape size = s_.y();
    if (pool) size[kH] /= 2, size[kW] /= 2;
    const Layout layout = Layout::dense(trial_);
    const Array<T> y(trial_, size, layout), add = normal<T>(trial_, size, layout);
    const Array<T> bias = normal<T>(trial_, {1, 1, 1, size[kC]});
    trial_.describe_array("y", y);
    trial_.describe("\n  forward: bias", has_bias, "pool", pool, "add", adds, "relu", clamps, "packing",
                    int(packing));

    const auto output = [&](Index n, Index k, Index h, Index w) {
      double sum = 0, energy = 0;
      for_each_cell({1, s_.rows.taps, s_.columns.taps, s_.in}, [&](Index, Index i, Index j, Index c) {
        const double input = padded(x, n, k / s_.out * s_.in + c, h, w, i, j);
        sum += input * weight(k, c, i, j), energy += input * input;
      });
      Exact result = biased(sum, energy, has_bias ? bias.data[k] : 0);
      if (adds) result = plus(result, add(n, k, h, w));
      return Exact{clamps ? relu(result.value) : result.value, result.size};
    };
    const auto pooled = [&](Index n, Index k, Index h, Index w) {
      Exact best{-INFINITY, 0};
      for (Index i = 0; i < 4; i++) {
        const auto [value, size] = output(n, k, 2 * h + i / 2, 2 * w + i % 2);
        best = {value > best.value || std::isnan(value) ? value : best.value, std::max(best.size, size)};
      }
      return best;
    };
    trial_.verify<T>({pool ? Result<T>(y, pooled) : Result<T>(y, output)}, [&] {
      const bool ahead = packing != Packing::kEachCall;
      const Packed packed =
          ahead ? conv_.pack(x, weight, s_.y(), packing, channels_last, foresees_pool) : Packed{};
      conv_.plan(x, weight, s_.y());
      conv_.forward(x, weight, has_bias ? bias.data : nullptr, y, {pool, adds ? add.data : nullptr, clamps},
                    ahead ? &packed : nullptr);
    });
  }

  void input_grad() {
    const Array<T> grad_y = images("grad_y", s_.y()), weight = weights();
    const bool has_bias = trial_.one_in(3), adds = trial_.one_in(4), gated = trial_.one_in(4);
    const Layout layout = Layout::dense(trial_);
    const Array<T> grad_x(trial_, s_.x(), layout), bias = normal<T>(trial_, {1, 1, 1, s_.x()[kC]});
    const Array<T> add = normal<T>(trial_, s_.x(), layout), gate = normal<T>(trial_, s_.x(), layout);
    trial_.describe_array("grad_x", grad_x);
    trial_.describe("\n  input gradient: bias", has_bias, "add", adds, "gate", gated);

    std::vector<Sum> all(grad_x.count());
    const View<Sum> sums = c_ordered(all.data(), s_.x());
    for_each_cell(s_.y(), [&](Index n, Index k, Index h, Index w) {
      const double grad = grad_y(n, k, h, w);
      for_each_cell({1, s_.rows.taps, s_.columns.taps, s_.in}, [&](Index, Index i, Index j, Index c) {
        const Index row = s_.rows.source(h, i), column = s_.columns.source(w, j);
        if (!s_.rows.holds(row) || !s_.columns.holds(column)) return;
        Sum& sum = *sums.at(n, k / s_.out * s_.in + c, row, column);
        sum.value += grad * weight(k, c, i, j), sum.squares += grad * grad;
      });
    });
    const auto expected = [&](Index n, Index c, Index h, Index w) {
      const Sum& sum = *sums.at(n, c, h, w);
      const Exact result = biased(sum.value, sum.squares, has_bias ? bias.data[c] : 0);
      return gated && gate(n, c, h, w) <= 0 ? Exact{} : adds ? plus(result, add(n, c, h, w)) : result;
    };
    trial_.verify<T>({{grad_x, expected}}, [&] {
      conv_.input_grad(grad_y, weight, has_bias ? bias.data : nullptr, grad_x,
                       {.add = adds ? add.data : nullptr, .gate = gated ? gate.data : nullptr});
    });
  }

  void weight_grad() {
    const Array<T> x = images("x", s_.x()), grad_y = images("grad_y", s_.y());
    // Two outliers could have a product that only a double holds.
    grad_y.for_each([](T& value) { value = std::isfinite(value) ? std::min(value, T(1e4)) : value; });
    const Array<T> grad_weight(trial_, s_.weight(), Layout::dense(trial_));
    const Array<T> grad_bias(trial_, {1, 1, 1, s_.y()[kC]});
    const bool together = trial_.one_in(2);
    trial_.describe_array("grad_weight", grad_weight);
    trial_.describe("\n  weight gradient: with bias", together);

    const Shape pixels{1, s_.images, s_.rows.outputs(), s_.columns.outputs()};
    const auto of_weight = [&](Index k, Index c, Index i, Index j) {
      const Index channel = k / s_.out * s_.in + c;
      Sum sum;
      for_each_cell(pixels, [&](Index, Index n, Index h, Index w) {
        sum += padded(x, n, channel, h, w, i, j) * grad_y(n, k, h, w);
      });
      return sum;
    };
    const auto of_bias = [&](Index, Index, Index, Index k) {
      Sum sum;
      for_each_cell(pixels, [&](Index, Index n, Index h, Index w) { sum += grad_y(n, k, h, w); });
      return sum;
    };
    trial_.verify<T>({{grad_weight, of_weight, Accuracy::kOverall}, {grad_bias, of_bias}}, [&] {
      conv_.weight_grad(x, grad_y, grad_weight, together ? grad_bias.data : nullptr);
      if (!together) kernels<T>().channel_sum(grad_y, grad_bias.data);
    });
  }

 private:
  Array<T> images(const char* name, Shape size) {
    const Array<T> array = normal<T>(trial_, size, Layout::any(trial_));
    trial_.describe_array(name, array);
    season(trial_, array);
    return array;
  }

  Array<T> weights() {
    Layout layout = Layout::any(trial_);
    std::ranges::replace(layout.step, 0, 1);  // repeated weights would repeat their rounding errors
    const Array<T> array = normal<T>(trial_, s_.weight(), layout);
    trial_.describe_array("weight", array);
    if (trial_.one_in(15)) trial_.describe("not finite"), spoil(trial_, array);
    return array;
  }

  // What tap (i, j) of output (h, w) reads.
  double padded(const Array<T>& x, Index n, Index c, Index h, Index w, Index i, Index j) const {
    const Index row = s_.rows.source(h, i), column = s_.columns.source(w, j);
    return s_.rows.holds(row) && s_.columns.holds(column) ? x(n, c, row, column) : 0;
  }

  Trial& trial_;
  const Sizes s_;
  const Convolution<T> conv_;
};

}  // namespace

template <class T>
void convolution(Trial& trial) {
  const Sizes s = random_sizes(trial);
  const Index taps = s.rows.taps * s.columns.taps;
  const bool suits_winograd =
      s.in >= 8 ? s.out >= 8 && taps > 1 && s.rows.suits_winograd() && s.columns.suits_winograd()
                : s.in && s.out >= 4 && s.out <= 256 && s.in * taps <= 512 && s.rows.taps > s.rows.stride &&
                      s.columns.taps >= s.columns.stride && s.rows.dilation * s.columns.dilation == 1;
  const Algorithm algorithm = suits_winograd && !trial.one_in(3)
                                  ? Algorithm::kWinograd
                                  : trial.among({Algorithm::kAuto, Algorithm::kAuto, Algorithm::kDirect});
  trial.describe("convolution: algorithm", int(algorithm), "groups", s.groups);
  for (const Side& side : {s.rows, s.columns}) {
    trial.describe("| stride", side.stride, "dilation", side.dilation, "padding", side.before, side.after);
  }
  Passes<T> passes(trial, s, algorithm);
  (passes.*trial.among({&Passes<T>::forward, &Passes<T>::input_grad, &Passes<T>::weight_grad}))();
}

template void convolution<float>(Trial&);
template void convolution<double>(Trial&);

}  // namespace convolt::check
