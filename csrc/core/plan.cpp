#include <bit>
#include <cmath>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "core/planner.h"

namespace convolt {

void spread(Plan& plan, Blocks::Side& side, Index other_tasks) {
  const auto tasks = [&] { return other_tasks * plan.channel_tasks(); };
  const auto uneven = [&] { return round_up(tasks(), plan.threads) * 8 > tasks() * 9; };
  const Index parts = side.parts;
  const bool enough = tasks() >= 2 * plan.threads;
  while (uneven() && side.parts < side.units()) side.parts++;
  if (uneven() && enough) side.parts = parts;
}

void Planner::choose_parts(Plan& plan, double cycles_a_part) const {
  constexpr Index kMostParts = 64;
  const double affordable = plan.cycles / cycles_a_part;
  const Index wanted = Index(std::min(affordable, 2 * std::sqrt(affordable)));
  const Index most = std::min({plan.blocks.count(), kMostParts, 6 + machine.fitting(kSpareBytes, weights())});
  plan.parts = Index(std::bit_floor(std::size_t(std::clamp<Index>(wanted, 1, most))));
  plan.shared_bytes = plan.parts * weights() * machine.element_bytes;
}

Plan Planner::cut(const Choice& choice, int threads) const {
  Plan plan{
      choice, threads, {}, {groups, 1, groups}, {out_channels, machine.panel}, {in_channels, machine.lanes}};
  plan.round = kRound;
  switch (plan.method) {
    case Method::kDirect:
      gradient ? cut_direct_grad(plan) : cut_direct(plan);
      break;
    case Method::kPlanar:
      cut_planar(plan);
      break;
    case Method::kScatter:
      cut_scatter(plan);
      break;
    case Method::kDots:
      cut_dots(plan);
      break;
    case Method::kRowPairs:
      cut_row_pairs(plan);
      break;
    case Method::kDepthwise:
    case Method::kDepthwisePlanar:
      cut_depthwise(plan);
      break;
    case Method::kWinograd:
      gradient ? cut_winograd_grad(plan) : cut_winograd(plan);
      break;
  }
  return plan;
}

Plan Planner::compare(Algorithm algorithm) const {
  Choice best = direct(false);
  const auto consider = [&](const Choice& other) {
    if (other.cycles < best.cycles) best = other;
  };
  // However few its pixels, a plane takes three cache lines.
  if ((algorithm != Algorithm::kPlain || !gradient) && in_channels * 3 * kCacheLine <= kTaskBytes / 2) {
    consider(planar(false));
    if (columns.taps > 1) consider(planar(true));
  }
  if (algorithm != Algorithm::kPlain) {
    if (can_trim()) consider(direct(true));
    if (scatters(false)) consider(scatter(false));
    if (scatters(true)) consider(scatter(true));
    if (takes_dots()) consider(dots());
    if (is_depthwise()) consider(depthwise());
    if (slides_down()) consider(depthwise_planar());
  }
  if (pairs_rows() && (algorithm == Algorithm::kExact || algorithm == Algorithm::kRowPairs)) {
    if (algorithm == Algorithm::kRowPairs) best.cycles = INFINITY;
    consider(row_pairs(false));
    consider(row_pairs(true));
  }
  // A small job is done before Winograd's schemes could be compared.
  const double small = packing == Packing::kEachCall ? 120'000 : 20'000;
  const bool forced = algorithm == Algorithm::kWinograd;
  if (winograd_applies() && (forced || (algorithm == Algorithm::kAuto && best.cycles > small))) {
    if (const std::optional<Choice> choice = winograd(); choice && (forced || choice->cycles < best.cycles)) {
      return cut(*choice);
    }
    if (forced)
      throw std::invalid_argument(
          "algorithm 'winograd' would need too much scratch for this kernel; use 'auto'");
  }
  return cut(best);
}

Plan Planner::choose(Algorithm algorithm) const {
  using Question = std::tuple<ConvShape, Layouts, const Machine*, bool, Packing, Index, Algorithm, int>;
  constexpr int kBits = 7;
  thread_local std::vector<std::pair<Question, Plan>> recent(1 << kBits);
  const Question question{*this,   layouts, &machine,  gradient,
                          packing, unit,    algorithm, threads_for(INFINITY)};
  std::uint64_t hash = gradient;
  for (const Index size : {images, groups, in_channels, out_channels, rows.outputs, rows.taps, rows.stride,
                           rows.pad, columns.outputs, columns.taps, columns.pad})
    hash = (hash + size) * 0x9E3779B97F4A7C15;
  auto& entry = recent[hash >> (64 - kBits)];
  if (entry.first != question) entry = {question, compare(algorithm)};
  return entry.second;
}

bool Planner::suits(const Choice& choice) const {
  if (choice.method == Method::kDots) return takes_dots();
  return choice.method == Method::kScatter ? scatters(choice.by_channels)
                                           : choice.method != Method::kDepthwisePlanar || slides_down();
}

void require_winograd(const ConvShape& shape) {
  if (const Planner planner{shape, {}, {}}; planner.winograd_applies() || planner.pairs_rows()) return;
  throw std::invalid_argument(
      "algorithm 'winograd' needs at least 8 input and 8 output channels a group, a kernel larger than 1x1, "
      "and no axis with both a stride and a dilation; or fewer input channels, 4 to 256 output channels, and "
      "undilated filters of up to 512 weights, taller than the stride and at least as wide as the stride; "
      "use 'auto'");
}

void cut_channelwise(Plan& plan, const ConvShape& shape, Index plane_vectors, Index unit, Index multiple,
                     const Machine& machine) {
  const Axis &rows = shape.rows, &columns = shape.columns;
  const Index cells = std::min(rows.stride, rows.inputs) * std::min(columns.stride, columns.inputs) + 1;
  const Index room = machine.fitting(l2_cache_bytes() * (plan.staged ? 1 : 8) / 4, cells);

  const bool by_planes = plane_vectors != kWholePixels;
  const Index channels =
      std::clamp<Index>(room / (by_planes ? rows.outputs * columns.outputs : 16),
                        std::max(plane_vectors, Index(1)) * machine.lanes, by_planes ? 128 : 1024);
  plan.groups = {shape.groups, machine.lanes / std::max(shape.in_channels, shape.out_channels)};
  plan.groups.parts = ceil_div(plan.groups.units(), channels / machine.lanes);
  const Index width = plan.groups.largest_units() * machine.lanes;
  const Index min_rows = plan.staged ? std::min<Index>(2 * rows.taps / rows.stride + 1, 16) : 1;
  constexpr Index kMostPixels = 8192;  // whose weight gradient is one chain of sums
  for (Index pixels = std::min(room / width, kMostPixels);; pixels /= 2) {
    plan.blocks = {shape.images,
                   {rows.outputs, unit},
                   {columns.outputs, unit},
                   pixels / (unit * unit),
                   min_rows,
                   plan.groups.parts % multiple ? multiple : 1};
    const Block block = plan.blocks.largest();
    const auto reach = [](const Axis& axis, Range range) {
      return std::min(axis.reach(range).count, axis.inputs);
    };
    const Index held =
        block.images.count * reach(rows, block.rows) * reach(columns, block.columns) + block.pixels();
    plan.task_bytes = plan.staged ? held * width * machine.element_bytes : 0;
    const bool mostly_unread = plan.staged && shape.in_channels * shape.out_channels == 1 &&
                               held > 16 * shape.taps() * block.pixels() + 1024;
    if (plan.task_bytes <= kTaskBytes / 4 && !mostly_unread) return;
    if (pixels <= 1 || mostly_unread) break;
  }
  // The windows are too large or too sparse to stage, but a single channel can be read where it lies.
  plan.groups = {shape.groups, 1, shape.groups};
  plan.task_bytes = 0;
}

void cut_planewise(Plan& plan, const ConvShape& shape, Index row_unit) {
  constexpr Index kTaskElements = 32768;
  const Index width = shape.columns.outputs, plane = round_up(shape.rows.outputs, row_unit) * width;
  const Index outputs = kTaskElements / std::min<Index>(shape.rows.stride * shape.columns.stride, 16) /
                        std::min<Index>(shape.out_channels, 8);
  const Index pixels = std::max(outputs / shape.groups, std::min(outputs, plane));
  plan.blocks = {shape.images, {shape.rows.outputs, row_unit}, {width}, pixels / row_unit};
  plan.groups = {shape.groups, 1, std::min(shape.groups, ceil_div(shape.groups * plane, outputs))};
}

std::string Plan::describe() const {
  const auto scheme = [](const Tiling& axis) {
    return "F(" + std::to_string(axis.scheme->outputs) + "," + std::to_string(axis.scheme->taps) + ")";
  };
  switch (method) {
    case Method::kDirect:
      return "vectors along the output channels";
    case Method::kPlanar:
      return "vectors along the width";
    case Method::kScatter:
      return by_channels ? "products scattered, vectors along the input channels"
                         : "products scattered, vectors along the pixels";
    case Method::kRowPairs:
      return by_channels ? "rows in pairs, vectors along the output channels"
                         : "rows in pairs, vectors along the width";
    case Method::kDots:
      return "vectors along the input channels";
    case Method::kDepthwise:
      return "depthwise, vectors along the channels";
    case Method::kDepthwisePlanar:
      return "depthwise, vectors along the width";
    case Method::kWinograd:
      break;
  }
  return scheme(rows) + " x " + scheme(columns) + ", filters transformed " +
         (shared ? "once" : "in each task");
}

}  // namespace convolt
