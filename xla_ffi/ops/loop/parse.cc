// Checks calls of a fused loop.
#include "ops/loop/targets.h"

namespace gradops {
namespace {

constexpr Index kInstructionSize = 4;

LoopType checked_type(const char* name, DType dtype) {
  if (dtype == DType::kBFloat16) return LoopType::kBFloat16;
  if (dtype == DType::kFloat16) return LoopType::kFloat16;
  if (dtype == DType::kBool) return LoopType::kBool;
  require(dtype == DType::kFloat32 || dtype == DType::kInt32, name, " has dtype ", dtype,
          "; it must have float32, bfloat16, float16, int32 or bool");
  return LoopType::kBits32;
}

// Only the number of elements matters, not the buffer's shape.
LoopArray checked_array(const char* name, const Buffer& buffer, Index axes, Shape sizes) {
  require(0 <= axes && axes <= kAllAxesBits, name, " has the axes ", axes,
          "; they must be from 0 to 7");
  check_shape(name, buffer.shape, 0, kMostAxes);
  Index elements = 1;
  const auto has = [&](Index size, LoopAxis bit) {
    if (axes & bit) elements *= size;
    return size == 1 || axes & bit;
  };
  const LoopArray array{buffer.data,
                        checked_type(name, buffer.dtype),
                        has(sizes[0], kPlanesBit),
                        has(sizes[1], kRowsBit),
                        has(sizes[2], kColumnsBit),
                        0};
  require(product(buffer.shape) == elements, name, " has shape ", buffer.shape, "; with sizes ",
          sizes, " and the axes ", axes, " it must have ", elements, " elements");
  return array;
}

Instruction checked_instruction(Shape numbers, Index place, Index operands) {
  require(0 <= numbers[0] && numbers[0] <= static_cast<Index>(kLastOperation), "instruction ",
          place, " has the unknown operation ", numbers[0]);
  Instruction instruction{static_cast<Operation>(numbers[0]), {}};
  const Operation operation = instruction.operation;
  const Index end = operation == Operation::kOperand    ? operands
                    : operation == Operation::kConstant ? Index{1} << 32
                                                        : place;
  for (int i = 0; i < 3; ++i) {
    const Index argument = numbers[1 + i], own_end = i < max(arity(operation), 1) ? end : 1;
    require(0 <= argument && argument < own_end, "instruction ", place, " is ", numbers,
            "; its argument ", i, " must be at least 0 and less than ", own_end);
    instruction.arguments[i] = static_cast<std::uint32_t>(argument);
  }
  return instruction;
}

void check_sum(const LoopCall& loop, const LoopArray& sum, DType dtype) {
  require(dtype != DType::kBool && dtype != DType::kInt32, "a sum has dtype ", dtype,
          "; it must be a float");
  require(!sum.has_rows || !sum.has_columns || loop.rows == 1 || loop.columns == 1,
          "a result is a sum along the planes alone; it must be along the rows or columns too");
}

LoopCall fused_loop(const Call& call) {
  call.check_counts({0, kMostLoopOperands}, {1, kMostLoopResults});
  const Shape sizes = call.integers("sizes"), code = call.integers("code");
  check_attribute("sizes", sizes, 3, 1);
  check_shape("sizes", sizes, 3, 3);
  require(
      code.size % kInstructionSize == 0 && code.size <= kInstructionSize * kMostLoopInstructions,
      "code has ", code.size, " integers; it must have 4 for each of at most ",
      kMostLoopInstructions, " instructions");
  LoopCall loop;
  loop.planes = sizes[0], loop.rows = sizes[1], loop.columns = sizes[2];
  loop.operand_count = std::ssize(call.operands), loop.result_count = std::ssize(call.results);
  loop.instruction_count = code.size / kInstructionSize;
  for (Index i = 0; i < loop.instruction_count; ++i) {
    const Shape numbers = code.slice(piece(i, kInstructionSize, code.size));
    loop.instructions[i] = checked_instruction(numbers, i, loop.operand_count);
  }

  const Shape axes = call.integers("axes"), values = call.integers("result_values");
  require(axes.size == loop.operand_count + loop.result_count, "axes is ", axes,
          "; it needs an entry for each operand and then for each result");
  require(values.size == loop.result_count, "result_values is ", values,
          "; it needs an entry for each result");
  for (Index i = 0; i < loop.operand_count; ++i) {
    loop.operands[i] = checked_array("an operand", call.operands[i], axes[i], sizes);
  }
  for (Index i = 0; i < loop.result_count; ++i) {
    LoopArray& result = loop.results[i] =
        checked_array("a result", call.results[i], axes[loop.operand_count + i], sizes);
    result.value = values[i];
    require(0 <= result.value && result.value < loop.instruction_count, "result_values is ", values,
            "; there are only ", loop.instruction_count, " instructions");
    if (!result.has_all_axes()) check_sum(loop, result, call.results[i].dtype);
  }
  return loop;
}

}  // namespace

constinit const Target<LoopCall> kFusedLoop{"gradops_fused_loop_v1", fused_loop,
                                            [](const Call&) { return Element::kFloat32; }};

}  // namespace gradops
