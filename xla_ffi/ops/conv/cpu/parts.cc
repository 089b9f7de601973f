#include "ops/conv/cpu/parts.h"

#include <cstring>

#include "cpu/gemm/gemm.h"

namespace gradops {

Range outputs_reading(const Axis& axis, Range taps, Range cells) {
  const Index first =
      ceil_div(cells.begin + axis.low - (taps.end - 1) * axis.dilation, axis.stride);
  const Index last = floor_div(cells.end - 1 + axis.low - taps.begin * axis.dilation, axis.stride);
  const Index begin = clamp(first, 0, axis.output);
  return {begin, clamp(last + 1, begin, axis.output)};
}

Axis part_of(const Axis& axis, Range cells, Range taps, Range outputs) {
  Axis part{cells.size(), outputs.size(), taps.size(), axis.stride, axis.dilation};
  part.low = axis.low + cells.begin - taps.begin * axis.dilation - outputs.begin * axis.stride;
  part.high = (part.output - 1) * part.stride + part.extent() - part.low - part.input;
  return part;
}

WeightGradCall one_problem(const WeightGradCall& call, Index problem, Element element) {
  const auto own = [&](auto array) { return of_problem(array, problem, element); };
  WeightGradCall part{call.geometry,
                      {own(call.arrays.x), own(call.arrays.dy), own(call.arrays.dw)}};
  part.geometry.problems = part.geometry.weight_problems = 1;
  return part;
}

Index cropped_dy_elements(const ConvGeometry& geometry, const Operand& dy, const Box& box) {
  return (dy.problem_step == 0 ? 1 : geometry.problems) * box.size() * geometry.out_channels();
}

Operand crop_dy(const ConvGeometry& geometry, const Operand& dy, const Box& box, void* to,
                Element to_element, const Machine& machine, const ThreadPool& pool) {
  const auto& axes = geometry.window.axes;
  const Index cell = geometry.flags.channels_first ? 1 : geometry.out_channels();
  const Index rows = box.axes[2].size(), length = box.axes[kWidth].size() * cell;
  const Index row_step = axes[kWidth].output * cell, total = cropped_dy_elements(geometry, dy, box);
  const Index bytes = element_bytes(machine.element), to_bytes = element_bytes(to_element);
  // A sheet is the rows at one depth of an image, or of one of its channels if those come first.
  const Index sheets = total / (rows * length), workers = machine.for_moving(2.0 * total).threads;
  const Index block = ceil_div(sheets, workers);
  const Gemm& widening = widening_gemm(machine);
  parallel_for(pool, workers, ceil_div(sheets, block), [&](Index task, Index) {
    const Range own = piece(task, block, sheets);
    for (Index sheet = own.begin; sheet < own.end; ++sheet) {
      Index image = sheet;
      const Index d = box.axes[1].begin + take_coordinate(image, box.axes[1].size());
      const Index row = (image * axes[1].output + d) * axes[2].output + box.axes[2].begin;
      const void* const from =
          advance(dy.data, (row * row_step + box.axes[kWidth].begin * cell) * bytes);
      void* const copy = advance(to, sheet * rows * length * to_bytes);
      if (to_bytes != bytes) {
        widening.pack_a(copy, length, from, row_step, 1, rows, length);
        continue;
      }
      for (Index r = 0; r < rows; ++r) {
        std::memcpy(advance(copy, r * length * bytes), advance(from, r * row_step * bytes),
                    length * bytes);
      }
    }
  });
  return {to, dy.problem_step == 0 ? 0 : total / geometry.problems};
}

}  // namespace gradops
