// Parts of a convolution, as convolutions of their own.
#pragma once

#include "common/box.h"
#include "cpu/runtime/machine.h"
#include "cpu/runtime/parallel_for.h"
#include "ops/conv/call.h"

namespace gradops {

// The outputs at which some of these taps may read some of these cells.
Range outputs_reading(const Axis& axis, Range taps, Range cells);

// The same axis with only these cells, taps and outputs. All other cells count as zeros.
Axis part_of(const Axis& axis, Range cells, Range taps, Range outputs);

// An Operand or a Result, as that of a call with one problem.
template <class Array>
Array of_problem(Array array, Index problem, Element element) {
  if (!array.data) return {};
  return {array.of(problem, element_bytes(element))};
}

WeightGradCall one_problem(const WeightGradCall& call, Index problem, Element element);

// Copies a box of dy's pixels, for each problem with a dy of its own, into `to`. That has the same
// layout, and is of the machine's type or of the type of its sums.
Operand crop_dy(const ConvGeometry& geometry, const Operand& dy, const Box& box, void* to,
                Element to_element, const Machine& machine, const ThreadPool& pool);
Index cropped_dy_elements(const ConvGeometry& geometry, const Operand& dy, const Box& box);

}  // namespace gradops
