// Random fused loops, with results from a plain interpreter.
#include <algorithm>
#include <bit>

#include "harness.h"
#include "ops/loop/call.h"

namespace gradops::testing {
namespace {

using enum Operation;

// An instruction's value at every point. Masks are 0 and 1 here.
struct Values {
  enum Kind { kNumber, kMask, kUnknown } kind;
  std::vector<double> at;
};

class LoopDrawer {
 public:
  explicit LoopDrawer(Random& random) : random_(random) {
    do {
      sizes_ = {random.among({1, 1, 2, 5}), random.among({1, 2, 7, 70, 300}),
                random.among({1, 3, 16, 24, 49, 257, 2100, 17000})};
    } while (product(to_shape(sizes_)) > 40'000);
    points_ = product(to_shape(sizes_));
    add_operand(kAllAxesBits, float_type());
    add_operand(random.between(0, 7), DType::kBool);
    for (Index i = random.between(0, 5); i > 0; --i)
      add_operand(random.between(0, 7), float_type());
    for (Index i = random.between(0, 30); i > 0; --i) add_instruction();
    for (Index i = random.between(1, 4); i > 0; --i) add_result();
    check_.attributes["sizes"] = sizes_;
    if (random.one_in(2)) make_first_operand_a_view();
    if (random.one_in(2)) write_last_result_twice();
  }

  Check take() { return std::move(check_); }

 private:
  DType float_type() { return static_cast<DType>(random_.among({0, 0, 0, 2, 3})); }

  Sizes shape_of(Index axes) const {
    return {axes & kPlanesBit ? sizes_[0] : 1, axes & kRowsBit ? sizes_[1] : 1,
            axes & kColumnsBit ? sizes_[2] : 1};
  }

  Index offset_in(const Sizes& shape, Index point) const {
    const Index column = take_coordinate(point, sizes_[2]), row = take_coordinate(point, sizes_[1]);
    return (point % shape[0] * shape[1] + row % shape[1]) * shape[2] + column % shape[2];
  }

  Index add(Operation operation, Sizes arguments, Values::Kind kind, auto value_at) {
    arguments.resize(3);
    Sizes& code = check_.attributes["code"];
    code.insert(code.end(),
                {static_cast<Index>(operation), arguments[0], arguments[1], arguments[2]});
    Values made{kind, std::vector<double>(points_)};
    for (Index i = 0; i < points_; ++i) {
      made.at[i] = value_at(i);
      // Beyond this, a sum might not be exact.
      if (std::abs(made.at[i]) > 200) made.kind = Values::kUnknown, made.at[i] = 0;
    }
    values_.push_back(std::move(made));
    return std::ssize(values_) - 1;
  }

  Index add_constant(float value) {
    return add(kConstant, {std::bit_cast<std::uint32_t>(value)}, Values::kNumber,
               [=](Index) { return value; });
  }

  void add_operand(Index axes, DType dtype) {
    const bool is_mask = dtype == DType::kBool;
    Array array = random_.integers(shape_of(axes), is_mask ? 0 : -3, is_mask ? 1 : 3);
    array.dtype = dtype;
    add(kOperand, {std::ssize(check_.operands)}, is_mask ? Values::kMask : Values::kNumber,
        [&](Index i) { return array.values[offset_in(array.shape, i)]; });
    check_.operands.push_back(array);
    check_.attributes["axes"].push_back(axes);
  }

  // Its lines are cut into pieces, whose runs lie with gaps and with two axes swapped.
  void make_first_operand_a_view() {
    const Array whole = check_.operands[0];
    const bool has_rows_in_line = random_.one_in(2);
    const Index outer = sizes_[0], inner = has_rows_in_line ? 1 : sizes_[1],
                line = points_ / outer / inner;
    Sizes &pieces = check_.attributes["pieces"], &walks = check_.attributes["walks"];
    pieces.resize(check_.operands.size());
    for (Index start = 0, width; start < line; start += width) {
      width = pieces[0] == 3 ? line - start : random_.between(1, line - start);
      const Index first = random_.between(0, 2), pitch = first + width;
      Array array({inner * outer * pitch});
      array.dtype = whole.dtype;
      for (Index i = 0; i < outer * inner; ++i) {
        std::copy_n(&whole.values[i * line + start], width,
                    &array.values[first + (i % inner * outer + i / inner) * pitch]);
      }
      walks.insert(walks.end(), {first, width, 2, outer, pitch, inner, outer * pitch});
      (pieces[0]++ ? check_.operands.emplace_back(array) : check_.operands[0]) = array;
    }
  }

  // As both parts of a concatenation, along the rows or the columns.
  void write_last_result_twice() {
    Sizes &axes = check_.attributes["axes"], &values = check_.attributes["result_values"];
    if (axes.back() != kAllAxesBits) return;
    const Array part = check_.results.back();
    const Index last = std::ssize(values) - 1, plane = sizes_[1] * sizes_[2];
    const bool by_row = random_.one_in(2);
    const Index run = by_row ? sizes_[2] : plane, pitch = (1 + by_row) * sizes_[2];
    Array& whole = check_.results.back() = Array({2 * points_});
    whole.dtype = part.dtype;
    for (Index i = 0; i < 2 * points_; ++i)
      whole.values[i] = part.values[i / run / 2 * run + i % run];
    Sizes& parts = check_.attributes["parts"];
    for (Index i = 0; i < last; ++i) parts.insert(parts.end(), {i, 0, 0, 0});
    parts.insert(parts.end(), {last, 0, pitch, 2 * plane, last, run, pitch, 2 * plane});
    axes.push_back(kAllAxesBits), values.push_back(values[last]);
  }

  // Mostly a recent one, which makes chains.
  Index pick(Values::Kind kind) {
    for (;;) {
      const Index last = std::ssize(values_) - 1;
      const Index value = random_.between(random_.one_in(2) ? max(last - 1, 0) : 0, last);
      if (kind == Values::kUnknown || values_[value].kind == kind) return value;
    }
  }

  void add_instruction() {
    const auto operation = static_cast<Operation>(
        random_.one_in(2) ? random_.between(1, static_cast<Index>(kLastOperation))
                          : static_cast<Index>(kAdd) + random_.between(0, 2));
    if (operation == kConstant) return void(add_constant(random_.between(-3, 3)));
    const bool is_logic = operation == kNot || operation == kAnd || operation == kOr;
    const bool compares = kEqual <= operation && operation <= kLessOrEqual;
    const bool is_inexact =
        (kSqrt <= operation && operation <= kErfc) || operation == kDivide || operation > kSelect;
    Sizes arguments;
    for (int i = 0; i < arity(operation); ++i) {
      const bool takes_mask = is_logic || (operation == kSelect && i == 0);
      arguments.push_back(pick(takes_mask   ? Values::kMask
                               : is_inexact ? Values::kUnknown
                                            : Values::kNumber));
    }
    const auto kind = is_inexact             ? Values::kUnknown
                      : is_logic || compares ? Values::kMask
                                             : Values::kNumber;
    add(operation, arguments, kind, [&](Index i) -> double {
      if (is_inexact) return 0;
      const double x = values_[arguments[0]].at[i], z = values_[arguments.back()].at[i];
      if (operation == kNegate) return -x;
      if (operation == kAbs) return std::abs(x);
      if (operation == kNot) return x == 0;
      if (operation == kAdd) return x + z;
      if (operation == kSubtract) return x - z;
      if (operation == kMultiply || operation == kAnd) return x * z;
      if (operation == kMaximum || operation == kOr) return std::max(x, z);
      if (operation == kMinimum) return std::min(x, z);
      if (operation == kEqual) return x == z;
      if (operation == kLess) return x < z;
      if (operation == kLessOrEqual) return x <= z;
      if (operation == kSelect) return x != 0 ? z : values_[arguments[1]].at[i];
      return x;
    });
  }

  void add_result() {
    Index value = pick(Values::kUnknown);
    const Values::Kind kind = values_[value].kind;
    // A value that we cannot predict is still computed, and then masked. Adding 0 makes -0 into +0.
    if (kind != Values::kMask) {
      const bool is_known = kind == Values::kNumber;
      const Index zero = add_constant(0), given = value;
      value = add(is_known ? kAdd : kAnd, {given, zero}, Values::kNumber,
                  [&](Index i) { return is_known ? values_[given].at[i] : 0; });
    }
    const Index axes = kind == Values::kMask ? 7 : random_.among({0, 1, 1, 2, 4, 5, 6, 7, 7, 7});
    Array result(shape_of(axes));
    result.dtype = kind == Values::kMask ? DType::kBool : float_type();
    const bool is_maximum = random_.one_in(3);
    if (is_maximum) {
      check_.attributes["maxima"].push_back(std::ssize(check_.results));
      std::ranges::fill(result.values, -INFINITY);
    }
    for (Index i = 0; i < points_; ++i) {
      double& total = result.values[offset_in(result.shape, i)];
      total = is_maximum ? std::max(total, values_[value].at[i]) : total + values_[value].at[i];
    }
    check_.results.push_back(result);
    check_.attributes["axes"].push_back(axes);
    check_.attributes["result_values"].push_back(value);
  }

  Random& random_;
  Sizes sizes_;
  Index points_;
  std::vector<Values> values_;
  Check check_{"fused_loop", {}, {}};
};

}  // namespace

Check random_loop(Random& random) { return LoopDrawer(random).take(); }

}  // namespace gradops::testing
