#include "ops/loop/cpu/planner.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "common/lists.h"

namespace gradops {
namespace {

constexpr Index kTaskElements = 1 << 14, kMostTasks = 256, kLeastPieceStrips = 4;
// Rows are joined to at least this length. A column's sum then need not wait for its last term.
constexpr Index kLeastJoinedLength = 16 * kStrip;
// The floats of each array that is spread out. They stay in the first cache.
constexpr Index kSpreadOutFloats = kMostBlockColumns;
// The same for each view.
constexpr Index kStagedElements = 2 * kMostBlockColumns;

Spread spread_of(const LoopArray& array, const LoopCall& loop, bool is_result) {
  if (array.has_rows && array.has_columns && (array.has_planes || !is_result)) {
    return Spread::kEverywhere;
  }
  if (array.has_columns && loop.columns > 1) return Spread::kByColumn;
  if (array.has_rows) return Spread::kByRow;
  return is_result ? Spread::kByColumn : Spread::kByPlane;
}

ConstantKind kind_of(std::uint32_t bits) {
  const float number = std::bit_cast<float>(bits);
  return bits == 0 ? kPositiveZero : std::isnormal(number) ? kNeitherZeroNorNan : kAnyConstant;
}

}  // namespace

PlannedLoop::PlannedLoop(const LoopCall& loop)
    : loop_(loop),
      operands_{0, loop.operand_count},
      results_{loop.operand_count, loop.operand_count + loop.result_count} {
  plan.planes = loop.planes, plan.rows = loop.rows, plan.columns = loop.columns;
  arrays_.reserve(results_.end);
  for (Index i = 0; i < results_.end; ++i) {
    const bool is_result = i >= results_.begin;
    const LoopArray& array = is_result ? loop.results[i - results_.begin] : loop.operands[i];
    const Index size = (array.has_rows ? loop.rows : 1) * (array.has_columns ? loop.columns : 1);
    const BodyArray in_body{
        {}, LoopType::kBits32, 0, static_cast<std::int32_t>(array.value), array.is_maximum};
    arrays_.push_back({array.buffer, array.type, spread_of(array, loop, is_result), array.first,
                       array.has_planes ? max(array.plane_step, size) : 0, array.pitch,
                       List<Piece>{loop.pieces, kMostLoopPieces}.slice(array.pieces), in_body});
  }
  cut_into_tasks();
  make_body();
  for (Index i = 0; i < loop.result_count; ++i) {
    PlannedArray& result = arrays_[results_.begin + i];
    if (result.spread != Spread::kEverywhere) add_sum(result, loop.results[i]);
  }
  plan.operands = list_of(arrays_).slice(operands_);
  plan.results = list_of(arrays_).slice(results_);
}

bool PlannedLoop::has(Spread spread, Range arrays) const {
  return std::ranges::count(list_of(arrays_).slice(arrays), spread, &PlannedArray::spread) > 0;
}

bool PlannedLoop::has_views() const {
  return std::ranges::any_of(arrays_, [](const PlannedArray& own) { return own.pieces.size > 0; });
}

// Short or ragged rows are joined into whole strips, unless their own values or sums matter more.
bool PlannedLoop::joins_rows() const {
  for (const PlannedArray& array : arrays_) {
    if (array.spread == Spread::kEverywhere && array.pitch != plan.columns) return false;
  }
  if (plan.columns < kStrip) return true;
  const bool is_by_row = has(Spread::kByRow, results_) ||
                         (has(Spread::kByRow, operands_) && !has(Spread::kByColumn, results_));
  const bool gains = plan.columns < kLeastJoinedLength / 2 || plan.columns % kStrip != 0;
  return !is_by_row && gains && std::lcm(plan.columns, kStrip) <= kMostBlockColumns;
}

void PlannedLoop::cut_into_tasks() {
  const Index rows = plan.rows, columns = plan.columns;
  const Index elements = max(kTaskElements, plan.planes * rows * columns / kMostTasks);
  const bool has_columns = has(Spread::kByColumn, {0, results_.end});
  const Index widest = has_columns || has(Spread::kByRow, results_) ? kMostBlockColumns
                       : has_views()                                ? kStagedElements
                                                                    : elements;
  plan.piece_columns = columns <= widest ? columns : round_up(even_piece(columns, widest), kStrip);
  plan.pieces = ceil_div(columns, plan.piece_columns);

  plan.joined_rows = 1, plan.block_rows = kMostBlockRows;
  if (joins_rows()) {
    const Index length = round_up(kLeastJoinedLength, std::lcm(columns, kStrip));
    plan.joined_rows = min(length / columns, rows);
    if (has(Spread::kByRow, {0, results_.end})) {
      plan.block_rows = std::bit_floor(static_cast<std::size_t>(kSpreadOutFloats / length));
    }
  }
  if (has_views()) {
    const std::size_t staged_rows = kStagedElements / (plan.joined_rows * plan.piece_columns);
    plan.block_rows = clamp(std::bit_floor(staged_rows), 1, plan.block_rows);
  }
  // Enough rows to pay for the buffers of columns. Without those, a long row is read in its order.
  const Index least_rows = has_columns ? kMostBlockRows : 1;
  const Index wanted = plan.pieces > 1 && !has_columns ? 1 : elements / plan.piece_columns;
  plan.slice_rows = round_up(even_piece(rows, max(wanted, least_rows)), plan.joined_rows);
  plan.slices = ceil_div(rows, plan.slice_rows);
}

void PlannedLoop::cut_further(Index wanted_tasks) {
  if (has(Spread::kByColumn, results_) && !has(Spread::kByRow, results_) && !joins_rows()) {
    const Index pieces = ceil_div(wanted_tasks, plan.planes * plan.slices);
    Index width = max(ceil_div(plan.columns, pieces * kStrip), kLeastPieceStrips) * kStrip;
    // A last piece of less than a strip would be interpreted.
    while ((plan.columns - 1) % width + 1 < kStrip) width += kStrip;
    plan.piece_columns = min(plan.piece_columns, width);
    plan.pieces = ceil_div(plan.columns, plan.piece_columns);
  } else if (sums.empty()) {
    const Index rows = ceil_div(plan.rows, ceil_div(wanted_tasks, plan.planes * plan.pieces));
    plan.slice_rows = min(plan.slice_rows, round_up(rows, plan.joined_rows));
    plan.slices = ceil_div(plan.rows, plan.slice_rows);
  }
}

void PlannedLoop::make_body() {
  instructions_.assign(loop_.instructions, loop_.instructions + loop_.instruction_count);
  for (auto& [operation, arguments] : instructions_) {
    if (operation != Operation::kConstant) continue;
    constants_.push_back(arguments[0]);
    arguments[0] = constants_.size() - 1, arguments[1] = kind_of(constants_.back());
  }
  // A buffer has room for a strip more, since whole vectors are written.
  Index elements = 0, columns = 0, row_values = 0, scalars = std::ssize(constants_);
  const auto take = [](Index& used, Index count) { return (used += count) - count; };
  const bool is_joined = joins_rows();
  for (PlannedArray& array : arrays_) {
    BodyArray& own_part = array.in_body;
    if (array.spread == Spread::kByColumn) {
      own_part.access = Access::kColumns, own_part.place = take(columns, kColumnPitch);
    } else if (array.spread == Spread::kByPlane) {
      own_part.access = Access::kScalar, own_part.place = take(scalars, 1);
    } else if (array.spread == Spread::kByRow && !is_joined) {
      own_part.access = Access::kRows, own_part.place = take(row_values, kMostBlockRows + kStrip);
    } else {
      own_part.access = Access::kElements, own_part.place = take(elements, 1);
      if (array.spread == Spread::kEverywhere) own_part.type = array.type;
      if (array.spread == Spread::kByRow) {
        array.staged = own.add((kSpreadOutFloats + kStrip) * sizeof(float));
      } else if (array.pieces.size > 0) {
        array.staged =
            own.add(plan.block_rows * plan.joined_rows * plan.piece_columns * sizeof(float));
      }
    }
    body_arrays_.push_back(own_part);
  }
  plan.constants = list_of(constants_);
  plan.body = {list_of(instructions_), list_of(body_arrays_).slice(operands_),
               list_of(body_arrays_).slice(results_)};
  plan.column_buffers = own.add(columns * sizeof(float));
  plan.row_buffers = own.add(row_values * sizeof(float));
  plan.scalars = own.add(scalars * sizeof(float));
  plan.tiles = own.add(loop_.instruction_count * kInterpretedTile * sizeof(float));
}

void PlannedLoop::add_sum(PlannedArray& sum, const LoopArray& array) {
  const bool by_row = sum.spread == Spread::kByRow;
  const Index step = by_row ? plan.rows * plan.pieces : plan.slices * plan.columns;
  sum.partial = shared.add(plan.planes * step * sizeof(double));
  const Index planes = array.has_planes ? plan.planes : 1;
  const Index size = by_row ? plan.rows : array.has_columns ? plan.columns : 1;
  sums.push_back({.sum = sum,
                  .planes = planes,
                  .summed_planes = plan.planes / planes,
                  .plane_step = step,
                  .size = size,
                  .step = by_row ? plan.pieces : 1,
                  .terms = step / size,
                  .term_step = by_row ? 1 : size});
}

}  // namespace gradops
