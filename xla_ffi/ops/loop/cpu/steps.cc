#include "ops/loop/cpu/steps.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

namespace gradops {
namespace {

std::atomic<Index> chains{0};

constexpr int kNone = -1;

bool commutes(Operation operation) {
  using enum Operation;
  return operation == kAdd || operation == kMultiply || operation == kMaximum ||
         operation == kMinimum || operation == kEqual || operation == kAnd || operation == kOr;
}

// A formula that gives an instruction's value, and the values that are its arguments.
struct Match {
  int formula = kNone;
  std::array<std::int16_t, kMostFormulaArguments> arguments{kNone, kNone, kNone,
                                                            kNone, kNone, kNone};
};

// Covers a program with formulas, from its results backwards.
class Matcher {
 public:
  explicit Matcher(const LoopCall& loop) : loop_(loop), readers_(loop.instruction_count) {
    // A result counts twice, so that no chain swallows it.
    for (Index i = 0; i < loop.result_count; ++i) readers_[loop.results[i].value] += 2;
    for (Index value = 0; value < loop.instruction_count; ++value) {
      const Instruction& own = loop.instructions[value];
      for (int i = 0; i < arity(own.operation); ++i) ++readers_[own.arguments[i]];
    }
  }

  // The longest; of those, the one whose x is the latest value, which may still be in registers.
  Match best_for(int value) const {
    const Operation operation = loop_.instructions[value].operation;
    const auto merit = [&](const Match& match) {
      const int x = match.arguments[0];
      return std::pair(kFormulas[match.formula].size, is_computed(x) ? x : kNone);
    };
    Match best;
    for (int formula = 0; formula < kFormulaCount; ++formula) {
      const int root = kFormulas[formula].size - 1;
      if (kFormulas[formula].nodes[root].operation != operation) continue;
      for (int swapped = 0; swapped <= commutes(operation); ++swapped) {
        Match match{formula};
        if (!match_children(match, root, value, swapped)) continue;
        if (best.formula == kNone || merit(match) > merit(best)) best = match;
      }
    }
    return best;
  }

  bool is_computed(int value) const { return arity(loop_.instructions[value].operation) > 0; }

 private:
  bool match_children(Match& match, int node, int value, bool swapped) const {
    const Instruction &wanted = kFormulas[match.formula].nodes[node],
                      &given = loop_.instructions[value];
    for (int i = 0; i < arity(wanted.operation); ++i) {
      if (!match_node(match, wanted.arguments[i], given.arguments[i ^ swapped])) return false;
    }
    return true;
  }

  bool match_node(Match& match, int node, int value) const {
    const Instruction& wanted = kFormulas[match.formula].nodes[node];
    if (wanted.operation == Operation::kOperand) {
      std::int16_t& argument = match.arguments[wanted.arguments[0]];
      if (argument == kNone) argument = static_cast<std::int16_t>(value);
      return argument == value;
    }
    // A value that others read too would have to be computed twice.
    if (loop_.instructions[value].operation != wanted.operation || readers_[value] > 1)
      return false;
    const Match before = match;
    if (match_children(match, node, value, false)) return true;
    match = before;
    return commutes(wanted.operation) && match_children(match, node, value, true);
  }

  const LoopCall& loop_;
  std::vector<int> readers_;
};

class StepWriter {
 public:
  StepWriter(const LoopCall& loop, const bool (&accumulates)[kMostLoopResults])
      : loop_(loop), matcher_(loop), values_(loop.instruction_count) {
    made_.slot_count = loop.operand_count + loop.result_count;
    made_.steps.reserve(2 * values_.size());
    cover();
    for (int value = 0; value < std::ssize(values_); ++value) {
      if (!values_[value].is_needed) continue;
      matcher_.is_computed(value) ? compute(value) : place(value);
      for (int i = 0; i < loop.result_count; ++i) {
        if (loop.results[i].value != value) continue;
        hold(value);
        add(accumulates[i] ? kAccumulateStep : kStoreStep, loop.operand_count + i);
        made_.overwrites_early[i] = is_read_after(loop.results[i].data, value);
      }
    }
  }

  Steps take() { return std::move(made_); }

 private:
  struct Value {
    Match match;
    bool is_needed = false;
    int slot = kNone, last_reader = kNone;
  };

  void cover() {
    for (Index i = 0; i < loop_.result_count; ++i) {
      Value& own = values_[loop_.results[i].value];
      own.is_needed = true, own.last_reader = static_cast<int>(loop_.results[i].value);
    }
    for (int value = std::ssize(values_) - 1; value >= 0; --value) {
      if (!values_[value].is_needed || !matcher_.is_computed(value)) continue;
      values_[value].match = matcher_.best_for(value);
      for (int argument : values_[value].match.arguments) {
        if (argument == kNone) continue;
        values_[argument].is_needed = true;
        values_[argument].last_reader = std::max(values_[argument].last_reader, value);
      }
    }
  }

  void place(int value) {
    const auto& [operation, arguments] = loop_.instructions[value];
    if (operation == Operation::kOperand) return void(values_[value].slot = arguments[0]);
    values_[value].slot = made_.slot_count++;
    made_.constants.push_back({values_[value].slot, arguments[0]});
  }

  void compute(int value) {
    const auto& [formula, arguments] = values_[value].match;
    const bool reads_held = std::count(arguments.begin() + 1, arguments.end(), held_) > 0;
    if (held_ != kNone && (reads_held || values_[held_].last_reader > value)) spill();
    if (held_ != arguments[0]) add(kLoadStep, values_[arguments[0]].slot);
    Step step{static_cast<std::uint16_t>(formula), {}};
    for (int i = 1; i < kMostFormulaArguments && arguments[i] != kNone; ++i) {
      step.slots[i - 1] = static_cast<std::uint16_t>(values_[arguments[i]].slot);
    }
    made_.steps.push_back(step);
    if (kFormulas[formula].size > 1 + arity(loop_.instructions[value].operation)) ++chains;
    held_ = value;
    for (int argument : arguments) {
      if (argument == kNone || !matcher_.is_computed(argument)) continue;
      Value& own = values_[argument];
      if (own.last_reader != value || own.slot == kNone) continue;
      free_slots_.push_back(std::exchange(own.slot, kNone));
    }
  }

  // Only an operand or a constant is ever not held when it is needed as a result.
  void hold(int value) {
    if (held_ == value) return;
    if (held_ != kNone && values_[held_].last_reader > value) spill();
    add(kLoadStep, values_[value].slot);
    held_ = value;
  }

  void spill() {
    int& slot = values_[held_].slot;
    if (slot != kNone) return;
    if (free_slots_.empty()) free_slots_.push_back(made_.slot_count++);
    slot = free_slots_.back();
    free_slots_.pop_back();
    add(kStoreStep, slot);
  }

  bool is_read_after(const void* data, int value) const {
    for (int other = 0; other < std::ssize(values_); ++other) {
      const auto& [operation, arguments] = loop_.instructions[other];
      const bool is_same = operation == Operation::kOperand && values_[other].is_needed &&
                           loop_.operands[arguments[0]].data == data;
      if (is_same && values_[other].last_reader > value) return true;
    }
    return false;
  }

  void add(StepCode code, Index slot) {
    made_.steps.push_back({static_cast<std::uint16_t>(code), {static_cast<std::uint16_t>(slot)}});
  }

  const LoopCall& loop_;
  const Matcher matcher_;
  std::vector<Value> values_;
  std::vector<int> free_slots_;
  int held_ = kNone;
  Steps made_ = {};
};

}  // namespace

Steps choose_steps(const LoopCall& loop, const bool (&accumulates)[kMostLoopResults]) {
  return StepWriter(loop, accumulates).take();
}

Index chains_chosen() { return chains; }

}  // namespace gradops
