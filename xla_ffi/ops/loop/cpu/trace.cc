// Writes a body down as primitive steps, by running its operations on symbols.
#include <map>
#include <optional>

#include "ops/loop/cpu/functions.h"
#include "ops/loop/cpu/generated.h"

namespace gradops {
namespace {

// In the order of Step.
constexpr const char* kStepNames[] = {"add",
                                      "subtract",
                                      "multiply",
                                      "divide",
                                      "square_root",
                                      "multiply_add",
                                      "at_least",
                                      "at_most",
                                      "equal",
                                      "less",
                                      "less_or_equal",
                                      "select",
                                      "and",
                                      "or",
                                      "xor",
                                      "add_integers",
                                      "subtract_integers",
                                      "from_integer",
                                      "shift_left",
                                      "shift_right",
                                      "shift_right_signed",
                                      "round_to_float16"};
static_assert(std::size(kStepNames) == static_cast<int>(Step::kRoundToFloat16) + 1);
// In the order of LoopType.
constexpr const char* kTypeNames[] = {"float32", "bfloat16", "float16", "bool"};

// A value is its step's place in the trace. Equal steps share one.
struct OnSymbols {
  using Value = Index;
  static inline thread_local OnSymbols* current;

  Trace trace;
  std::map<Trace::value_type, Index> places;

  static Index add(std::string name, std::vector<Index> arguments) {
    const auto [found, is_new] =
        current->places.try_emplace({std::move(name), std::move(arguments)}, current->trace.size());
    if (is_new) current->trace.push_back(found->first);
    return found->second;
  }
  static Index constant(std::uint32_t bits) { return add("number", {bits}); }
  template <Step kStep>
  static Index step(auto... values) {
    return add(kStepNames[static_cast<int>(kStep)], {values...});
  }
  template <Step kStep>
  static Index shift(Index value, int bits) {
    return step<kStep>(value, Index{bits});
  }
};

using F = Number<OnSymbols>;

std::string type_name(const BodyArray& array) { return kTypeNames[static_cast<int>(array.type)]; }

Index read(const BodyArray& array) {
  const std::string name = array.access == Access::kElements  ? "load_" + type_name(array)
                           : array.access == Access::kColumns ? "column"
                           : array.access == Access::kRows    ? "row"
                                                              : "scalar";
  return OnSymbols::add(name, {array.place});
}

void write(const Body& body, const BodyArray& array, F value) {
  const bool is_rounded = body.instructions[array.value].operation == Operation::kRoundToBFloat16;
  if (array.type == LoopType::kBFloat16 && !is_rounded) {
    value = Functions<OnSymbols>::round_to_bfloat16(value);
  }
  const std::string how = array.is_maximum ? "maximum" : "add";
  const std::string name = array.access == Access::kElements  ? "store_" + type_name(array)
                           : array.access == Access::kColumns ? "columns_" + how
                                                              : "lanes_" + how;
  OnSymbols::add(name, {array.place, value.value});
}

// A bound that is known to be ordinary, as a ReLU's is, needs fewer steps for the same bits.
std::optional<F> bounded(const Body& body, const Instruction& own, const std::vector<F>& values) {
  const bool is_maximum = own.operation == Operation::kMaximum;
  for (int side = 0; side < 2 && (is_maximum || own.operation == Operation::kMinimum); ++side) {
    const Instruction& constant = body.instructions[own.arguments[side]];
    if (constant.operation != Operation::kConstant) continue;
    const F bound = values[own.arguments[side]], x = values[own.arguments[1 - side]];
    if (constant.arguments[1] == kNeitherZeroNorNan) {
      return is_maximum ? at_least(x, bound) : at_most(x, bound);
    }
    if (constant.arguments[1] == kPositiveZero && is_maximum) {
      return Functions<OnSymbols>::abs(at_least(x, bound));
    }
  }
  return {};
}

}  // namespace

Trace trace_of(const Body& body) {
  OnSymbols symbols;
  OnSymbols::current = &symbols;
  std::vector<F> values;
  for (const Instruction& own : body.instructions) {
    const auto& [a, b, c] = own.arguments;
    if (own.operation == Operation::kOperand) {
      values.push_back(F::of(read(body.operands[a])));
    } else if (own.operation == Operation::kConstant) {
      values.push_back(F::of(OnSymbols::add("scalar", {a})));
    } else if (own.operation == Operation::kPlace) {
      values.push_back(F::of(OnSymbols::add("point", {0})));
    } else if (const std::optional<F> value = bounded(body, own, values)) {
      values.push_back(*value);
    } else {
      const F x = values[a], y = values[b], z = values[c];
      with_operation(own.operation, [&]<Operation kOperation>() {
        values.push_back(Functions<OnSymbols>::apply<kOperation>(x, y, z));
      });
    }
  }
  for (const BodyArray& result : body.results) write(body, result, values[result.value]);
  OnSymbols::current = nullptr;
  return std::move(symbols.trace);
}

}  // namespace gradops
