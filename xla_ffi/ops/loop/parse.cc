// Checks calls of a fused loop.
#include "ops/loop/parse.h"

#include "ops/loop/targets.h"

namespace gradops {
namespace {

constexpr Index kInstructionSize = 4, kPartSize = 4;

// Only the number of elements matters, not the buffer's shape.
LoopArray checked_array(const char* name, const Buffer& buffer, Index place, Index axes,
                        Shape sizes, bool is_view = false) {
  require(0 <= axes && axes <= kAllAxesBits, name, " has the axes ", axes,
          "; they must be from 0 to 7");
  check_shape(name, buffer.shape, 0, kMostAxes);
  Index elements = 1;
  const auto has = [&](Index size, LoopAxis bit) {
    if (axes & bit) elements *= size;
    return size == 1 || axes & bit;
  };
  const LoopArray array{place,
                        checked_loop_type(name, buffer.dtype),
                        has(sizes[0], kPlanesBit),
                        has(sizes[1], kRowsBit),
                        has(sizes[2], kColumnsBit),
                        sizes[2]};
  require(!is_view || array.has_all_axes(), "a view must have all axes");
  require(is_view || product(buffer.shape) == elements, name, " has shape ", buffer.shape,
          "; with sizes ", sizes, " and the axes ", axes, " it must have ", elements, " elements");
  return array;
}

// Takes its numbers off the front of `walks`.
Piece checked_piece(Shape& walks, const Call& call, Index buffer) {
  require(walks.size >= 3 && 1 <= walks[2] && walks[2] <= kMostPieceAxes &&
              walks.size >= 3 + 2 * walks[2],
          "walks needs each piece's first element, width, and 1 to ", kMostPieceAxes, " axes");
  Piece piece{buffer, walks[0], walks[1], walks[2], {}, {}};
  Index sizes[kMostPieceAxes + 1] = {piece.width}, steps[kMostPieceAxes + 1] = {1};
  for (Index i = 0; i < piece.axes; ++i) {
    sizes[i + 1] = piece.sizes[i] = walks[3 + 2 * i];
    steps[i + 1] = piece.steps[i] = walks[4 + 2 * i];
  }
  check_reach("a piece", call.operands[buffer].shape, piece.first, {sizes, piece.axes + 1},
              {steps, piece.axes + 1});
  walks = walks.slice({3 + 2 * piece.axes, walks.size});
  return piece;
}

// `pieces` counts those of each operand, and is 0 unless that is a view. A view's first piece lies
// in the operand's own buffer. Those of the others follow the last operand.
void add_views(LoopCall& loop, const Call& call, Shape counts, Index given) {
  Shape walks = call.integers("walks");
  Index used = 0, next_buffer = loop.operand_count;
  for (Index i = 0; i < counts.size; ++i) {
    if (counts[i] == 0) continue;
    require(0 < counts[i] && counts[i] <= kMostLoopPieces - used &&
                counts[i] - 1 <= given - next_buffer,
            "pieces is ", counts, "; each needs an operand, of at most ", kMostLoopPieces);
    loop.operands[i].pieces = {used, used + counts[i]};
    Index lines = 0, line = 0;
    for (Index n = 0; n < counts[i]; ++n) {
      const Piece& piece = loop.pieces[used++] = checked_piece(walks, call, n ? next_buffer++ : i);
      const Index own = product({piece.sizes, piece.axes});
      require(
          (n == 0 || own == lines) && call.operands[piece.buffer].dtype == call.operands[i].dtype,
          "the pieces of a view differ in their lines or their dtypes");
      lines = own, line += piece.width;
    }
    const Index elements = loop.planes * loop.rows * loop.columns;
    require(elements % line == 0 && elements / line == lines, "a view has ", lines, " lines of ",
            line, " elements; the loop has ", elements);
  }
  require(walks.size == 0 && next_buffer == given, "there are more walks or operands than pieces");
}

Instruction checked_instruction(Shape numbers, Index place, Index operands) {
  require(0 <= numbers[0] && numbers[0] <= static_cast<Index>(kLastOperation), "instruction ",
          place, " has the unknown operation ", numbers[0]);
  Instruction instruction{static_cast<Operation>(numbers[0]), {}};
  const Operation operation = instruction.operation;
  const Index end = operation == Operation::kOperand    ? operands
                    : operation == Operation::kConstant ? Index{1} << 32
                    : operation == Operation::kPlace    ? 1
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

LoopArray checked_result(const LoopCall& loop, const Call& call, Shape part, Index first_buffer,
                         Index axes) {
  require(0 <= part[0] && part[0] < std::ssize(call.results), "a part is ", part,
          "; there are only ", call.results.size(), " results");
  const Buffer& buffer = call.results[part[0]];
  const Index sizes[] = {loop.planes, loop.rows, loop.columns}, steps[] = {part[3], part[2], 1};
  const bool is_part = part[1] != 0 || part[2] != 0 || part[3] != 0;
  LoopArray array =
      checked_array("a result", buffer, first_buffer + part[0], axes, {sizes, 3}, is_part);
  if (!array.has_all_axes()) check_sum(loop, array, buffer.dtype);
  if (!is_part) return array;
  check_reach("a part", buffer.shape, part[1], {sizes, 3}, {steps, 3});
  require(part[2] >= loop.columns && part[3] >= (loop.rows - 1) * part[2] + loop.columns,
          "a part is ", part, "; its rows or its planes overlap");
  array.first = part[1], array.pitch = part[2], array.plane_step = part[3];
  return array;
}

LoopCall fused_loop(const Call& call) {
  const bool has_views = call.has("pieces");
  const Index carried = call.has("carried") ? call.integer("carried") : 0;
  require(0 <= carried && carried <= kMostLoopResults, "carried is ", carried,
          "; it must be from 0 to ", kMostLoopResults);
  call.check_counts({carried, carried + kMostLoopOperands + has_views * kMostLoopPieces},
                    {1, kMostLoopResults});
  const Shape parts = call.has("parts") ? call.integers("parts") : Shape{};
  require(parts.size % kPartSize == 0 && parts.size <= kPartSize * kMostLoopResults, "parts has ",
          parts.size, " integers; it must have 4 for each of at most ", kMostLoopResults);
  const Shape sizes = call.integers("sizes"), axes = call.integers("axes"),
              pieces = has_views ? call.integers("pieces") : Shape{};
  check_attribute("sizes", sizes, 3, 1);
  check_shape("sizes", sizes, 3, 3);
  const Index given = std::ssize(call.operands) - carried;
  require(pieces.size <= min(given, kMostLoopOperands), "pieces is ", pieces,
          "; it needs an entry for each operand");
  LoopCall loop;
  loop.planes = sizes[0], loop.rows = sizes[1], loop.columns = sizes[2];
  loop.operand_count = has_views ? pieces.size : given;
  loop.result_count = parts.size > 0 ? parts.size / kPartSize : std::ssize(call.results);
  require(axes.size == loop.operand_count + loop.result_count, "axes is ", axes,
          "; it needs an entry for each operand and then for each result");
  for (Index i = 0; i < given; ++i) loop.buffers[i] = call.operands[i].data;
  for (Index i = 0; i < loop.operand_count; ++i) {
    const bool is_view = has_views && pieces[i] != 0;
    loop.operands[i] = checked_array("an operand", call.operands[i], i, axes[i], sizes, is_view);
  }
  if (has_views) add_views(loop, call, pieces, given);
  for (Index i = 0; i < std::ssize(call.results); ++i)
    loop.buffers[given + i] = call.results[i].data;
  for (Index i = 0; i < loop.result_count; ++i) {
    const Index whole[kPartSize] = {i};
    const Shape part =
        parts.size > 0 ? parts.slice(piece(i, kPartSize, parts.size)) : Shape{whole, kPartSize};
    loop.results[i] = checked_result(loop, call, part, given, axes[loop.operand_count + i]);
  }
  add_program(loop, call, "");
  return loop;
}

}  // namespace

LoopType checked_loop_type(const char* name, DType dtype) {
  if (dtype == DType::kBFloat16) return LoopType::kBFloat16;
  if (dtype == DType::kFloat16) return LoopType::kFloat16;
  if (dtype == DType::kBool) return LoopType::kBool;
  require(dtype == DType::kFloat32 || dtype == DType::kInt32, name, " has dtype ", dtype,
          "; it must have float32, bfloat16, float16, int32 or bool");
  return LoopType::kBits32;
}

void add_program(LoopCall& loop, const Call& call, const std::string& prefix) {
  const auto list = [&](const char* name) { return call.integers((prefix + name).c_str()); };
  const Shape code = list("code"), values = list("result_values");
  require(
      code.size % kInstructionSize == 0 && code.size <= kInstructionSize * kMostLoopInstructions,
      "code has ", code.size, " integers; it must have 4 for each of at most ",
      kMostLoopInstructions, " instructions");
  loop.instruction_count = code.size / kInstructionSize;
  for (Index i = 0; i < loop.instruction_count; ++i) {
    const Shape numbers = code.slice(piece(i, kInstructionSize, code.size));
    loop.instructions[i] = checked_instruction(numbers, i, loop.operand_count);
  }
  require(values.size == loop.result_count, "result_values is ", values,
          "; it needs an entry for each result");
  for (Index i = 0; i < loop.result_count; ++i) {
    require(0 <= values[i] && values[i] < loop.instruction_count, "result_values is ", values,
            "; there are only ", loop.instruction_count, " instructions");
    loop.results[i].value = values[i];
  }
  const Shape maxima = call.has((prefix + "maxima").c_str()) ? list("maxima") : Shape{};
  for (const Index result : maxima) {
    require(0 <= result && result < loop.result_count, "maxima is ", maxima, "; there are only ",
            loop.result_count, " results");
    loop.results[result].is_maximum = !loop.results[result].has_all_axes();
  }
}

constinit const Target<LoopCall> kFusedLoop{"gradops_fused_loop_v1", fused_loop,
                                            [](const Call&) { return Element::kFloat32; }};

}  // namespace gradops
