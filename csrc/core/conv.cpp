// The forward pass, and planning and packing for it.
#include "core/conv.h"

#include <stdexcept>

#include "core/simplify.h"

namespace convolt {
namespace {

// Below this share of taps that read the image, it pays to check whether the others can be left out.
constexpr double kLiveShare = 0.85;

// Simplifies and plans. The weights are checked only if the plan would skip padding.
template <class T>
std::pair<Conv<T>, Plan> prepare(const Conv<T>& given, View<const T> weight, Algorithm algorithm,
                                 Packing packing) {
  const double live_share = given.rows.live_share() * given.columns.live_share();
  Conv<T> conv = simplified(given, live_share < kLiveShare);
  const Plan plan = planner(conv, packing).choose(permitted(algorithm, given));
  const bool skips = plan.always_skips_padding() ? live_share < 1
                                                 : conv.skips_padding && (conv.taps() < given.taps() ||
                                                                          plan.method == Method::kDirect);
  if (!skips || kernels<T>().all_finite(weight)) return {conv, plan};
  conv = simplified(given, false);
  return {conv, planner(conv, packing).choose(Algorithm::kPlain)};
}

}  // namespace

template <class T>
ConvShape Convolution<T>::shape(const Shape& x, const Shape& y) const {
  const ConvShape whole{
      x[kN], groups, x[kC] / groups, y[kC] / groups, window.rows(x, y), window.columns(x, y)};
  if (algorithm == Algorithm::kWinograd) require_winograd(whole);
  return whole;
}

template <class T>
Conv<T> Convolution<T>::problem(View<const T> x, View<const T> weight, const T* bias, View<T> y,
                                Epilogue<T> epilogue) const {
  Shape size = y.size;
  if (epilogue.pool) size[kH] *= 2, size[kW] *= 2;
  return {shape(x.size, size),        x, Filters<const T>::of(weight, groups), bias, y, epilogue,
          past_caches(x, y, epilogue)};
}

template <class T>
void Convolution<T>::forward(View<const T> x, View<const T> weight, const T* bias, View<T> y,
                             Epilogue<T> epilogue, const Packed* packed) const {
  const Conv<T> given = problem(x, weight, bias, y, epilogue);
  if (!y.count()) return;
  if (packed && packed->kernels == &kernels<T>()) {
    if (packed->shape != given) throw std::invalid_argument("weights were packed for another shape");
    const Conv<T> conv = simplified(given, packed->simplified.skips_padding);
    // Arrays in another order than was foreseen may not suit the packed filters.
    if (const Planner ahead = planner(conv, Packing::kAhead);
        conv == packed->simplified && ahead.suits(packed->choice))
      return kernels<T>().conv(conv, ahead.cut(packed->choice), static_cast<const T*>(packed->filters.get()));
  }
  const auto [conv, plan] = prepare(given, weight, algorithm, Packing::kEachCall);
  kernels<T>().conv(conv, plan, nullptr);
}

template <class T>
Conv<T> Convolution<T>::outline(View<const T> x, View<const T> weight, Shape y, bool channels_last,
                                bool pool) const {
  if (pool) y[kH] /= 2, y[kW] /= 2;
  return problem(x, weight, nullptr,
                 channels_last ? pixel_major<T>(nullptr, y, y[kC]) : c_ordered<T>(nullptr, y), {pool});
}

template <class T>
Plan Convolution<T>::plan(View<const T> x, View<const T> weight, Shape y) const {
  const Conv<T> given = outline(x, weight, y, !planar(x), false);
  if (!given.y.count()) return {};
  return prepare(given, weight, algorithm, Packing::kEachCall).second;
}

template <class T>
Packed Convolution<T>::pack(View<const T> x, View<const T> weight, Shape y, Packing packing,
                            bool channels_last, bool pool) const {
  const Conv<T> given = outline(x, weight, y, channels_last, pool);
  if (!given.y.count()) return {};
  const auto [conv, plan] = prepare(given, weight, algorithm, packing);
  return {&kernels<T>(), given, conv, plan, kernels<T>().pack(conv, conv.filters, plan)};
}

template struct Convolution<float>;
template struct Convolution<double>;

}  // namespace convolt
