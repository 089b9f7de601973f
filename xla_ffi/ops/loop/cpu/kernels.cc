// A fused loop's tasks: for each block of rows, point the body at its arrays, and run it.
#include "cpu/simd/define_kernels.h"
#include "ops/loop/cpu/interpreter.h"
#include "ops/loop/cpu/views.h"

namespace gradops::GRADOPS_ISA {

class Worker {
 public:
  Worker(const LoopPlan& plan, void* const* buffers, std::byte* shared, std::byte* scratch)
      : plan_(plan), buffers_(buffers), shared_(shared), scratch_(scratch) {
    block_.row_points = plan.joined_rows * plan.columns;
    block_.columns = plan.column_buffers.in<float>(scratch);
    block_.row_values = plan.row_buffers.in<float>(scratch);
    block_.scalars = plan.scalars.in<float>(scratch);
    for (Index i = 0; i < plan.constants.size; ++i) {
      block_.scalars[i] = __builtin_bit_cast(float, plan.constants[i]);
    }
    for (Index i = 0; i < plan.operands.size; ++i) filled_from_[i] = -1;
  }

  void run(Index task) {
    piece_ = take_coordinate(task, plan_.pieces);
    columns_ = piece(piece_, plan_.piece_columns, plan_.columns);
    slice_ = task;
    const Range rows = piece(take_coordinate(task, plan_.slices), plan_.slice_rows, plan_.rows);
    plane_ = task;
    for (Index i = 0; i < plan_.operands.size; ++i) fill_buffer(plan_.operands[i], filled_from_[i]);
    for (const PlannedArray& sum : plan_.results) {
      if (sum.spread != Spread::kByColumn) continue;
      fill_with(buffer_of(sum), length(), identity(sum.in_body.is_maximum));
      fill_with(column_totals(sum), columns_.size(), identity(sum.in_body.is_maximum));
    }
    for (Index row = rows.begin, terms = 0; row < rows.end;) {
      const Index whole = min(floor_div(rows.end - row, plan_.joined_rows), plan_.block_rows);
      const Range own{row, whole > 0 ? row + whole * plan_.joined_rows : rows.end};
      block_.rows = max(whole, 1);
      block_.length = whole > 0 ? length() : own.size() * columns_.size();
      run_block(own);
      row = own.end, terms += block_.rows;
      if (terms % kMostBlockRows == 0 || row == rows.end) flush_column_sums();
    }
  }

 private:
  Index length() const { return plan_.joined_rows * columns_.size(); }
  float* buffer_of(const PlannedArray& array) const {
    const BodyArray& own = array.in_body;
    if (own.access == Access::kElements) return array.staged.in<float>(scratch_);
    return (own.access == Access::kColumns ? block_.columns : block_.row_values) + own.place;
  }
  double* column_totals(const PlannedArray& sum) const {
    return sum.partial.in<double>(shared_) + slice_ * plan_.columns + columns_.begin;
  }

  // For an operand that is the same in all of the task's rows.
  void fill_buffer(const PlannedArray& operand, Index& filled_from) {
    const bool is_scalar = operand.spread == Spread::kByPlane;
    const Index first = plane_ * operand.plane_step + (is_scalar ? 0 : columns_.begin);
    if (!(is_scalar || operand.spread == Spread::kByColumn) || filled_from == first) return;
    filled_from = first;
    if (is_scalar) {
      float vector[kLanes<float>];
      read_array(vector, buffers_[operand.buffer], operand.type, first, 1);
      __builtin_memcpy(block_.scalars + operand.in_body.place, vector, sizeof(float));
      return;
    }
    for (Index i = 0; i < length(); i += columns_.size()) {
      read_array(buffer_of(operand) + i, buffers_[operand.buffer], operand.type, first,
                 columns_.size());
    }
  }

  void run_block(Range rows) {
    block_.first_point = (plane_ * plan_.rows + rows.begin) * plan_.columns + columns_.begin;
    for (const PlannedArray& operand : plan_.operands) {
      point_at(operand, rows);
      if (operand.spread == Spread::kByRow) read_rows(operand, rows);
      if (operand.pieces.size > 0) stage(operand, rows);
    }
    for (const PlannedArray& result : plan_.results) point_at(result, rows);
    if (plan_.function && block_.length >= kStrip) {
      plan_.function(&block_);
    } else {
      Interpreter(plan_.body, block_, plan_.tiles.in<float>(scratch_)).run();
    }
    for (const PlannedArray& result : plan_.results) {
      if (result.spread == Spread::kByRow) keep_row_sums(result, rows);
    }
  }

  GRADOPS_INLINE void point_at(const PlannedArray& array, Range rows) {
    if (array.in_body.access != Access::kElements) return;
    void*& first = block_.elements[array.in_body.place];
    Index& pitch = block_.pitches[array.in_body.place];
    if (array.spread == Spread::kByRow || array.pieces.size > 0) {
      first = buffer_of(array), pitch = length();
      return;
    }
    pitch = plan_.joined_rows * array.pitch;
    const Index offset =
        array.first + plane_ * array.plane_step + rows.begin * array.pitch + columns_.begin;
    with_elements(buffers_[array.buffer], array.type, offset,
                  [&](auto* element) { first = element; });
  }

  void stage(const PlannedArray& view, Range rows) {
    const bool is_one_run = columns_.size() == plan_.columns;
    const Index runs = is_one_run ? 1 : rows.size(), count = rows.size() / runs * columns_.size();
    for (Index run = 0; run < runs; ++run) {
      const Index first = block_.first_point + run * plan_.columns;
      copy_from_view(buffer_of(view), run * count, view, buffers_, {first, first + count});
    }
  }

  void read_rows(const PlannedArray& operand, Range rows) {
    const Index first = plane_ * operand.plane_step + rows.begin, count = rows.size();
    float* const to = buffer_of(operand);
    if (operand.in_body.access == Access::kRows) {
      return read_array(to, buffers_[operand.buffer], operand.type, first, count);
    }
    for (Index row = 0; row < count; row += kLanes<float>) {
      float values[kLanes<float>];
      const Index own = min(kLanes<float>, count - row);
      read_array(values, buffers_[operand.buffer], operand.type, first + row, own);
      for (Index i = 0; i < own; ++i) {
        fill_bits(to + (row + i) * plan_.columns, values + i, plan_.columns);
      }
    }
  }

  void keep_row_sums(const PlannedArray& sum, Range rows) {
    double* const totals = sum.partial.in<double>(shared_) +
                           (plane_ * plan_.rows + rows.begin) * plan_.pieces + piece_;
    const float* terms = buffer_of(sum);
    const Index each = sum.in_body.access == Access::kRows ? 1 : plan_.columns;
    for (Index row = 0; row < rows.size(); ++row) {
      float total = *terms++;
      for (Index i = 1; i < each; ++i) total = reduced(total, *terms++, sum.in_body.is_maximum);
      totals[row * plan_.pieces] = total;
    }
  }

  void flush_column_sums() {
    using Narrow = Lanes<float, kLanes<double>>;
    const Index columns = columns_.size();
    for (const PlannedArray& sum : plan_.results) {
      if (sum.spread != Spread::kByColumn) continue;
      double* const totals = column_totals(sum);
      float* const sums = buffer_of(sum);
      const bool is_maximum = sum.in_body.is_maximum;
      for (Index i = 0; is_maximum && i < length(); i += columns) {
        for (Index c = 0; c < columns; ++c)
          totals[c] = reduced<double>(totals[c], sums[i + c], true);
      }
      for (Index c = 0; !is_maximum && c < columns; c += kLanes<double>) {
        Vec<double> total = load(totals + c, columns - c);
        for (Index i = c; i < length(); i += columns) {
          total +=
              __builtin_convertvector(read_lanes<Narrow>(sums + i, kLanes<double>), Vec<double>);
        }
        store(totals + c, total, columns - c);
      }
      fill_with(sums, length(), identity(is_maximum));
    }
  }

  const LoopPlan& plan_;
  void* const* const buffers_;
  std::byte *const shared_, *const scratch_;
  Block block_;
  Index filled_from_[kMostLoopOperands];
  Index plane_ = 0, slice_ = 0, piece_ = 0;  // slices are counted through all planes
  Range columns_ = {};
};

void run_loop(const LoopPlan& plan, void* const* buffers, Range tasks, std::byte* shared,
              std::byte* scratch) {
  Worker worker(plan, buffers, shared, scratch);
  for (Index task = tasks.begin; task < tasks.end; ++task) worker.run(task);
}

void finish_sum(const SumPlan& plan, void* const* buffers, Index chunk, std::byte* shared) {
  const Range own =
      piece(take_coordinate(chunk, ceil_div(plan.size, kSumChunk)), kSumChunk, plan.size);
  const Index count = own.size(), plane = chunk;
  double totals[kSumChunk];
  const bool is_maximum = plan.sum.in_body.is_maximum;
  fill_with(totals, kSumChunk, identity(is_maximum));
  for (Index p = plane; p < plane + plan.summed_planes; ++p) {
    const double* from =
        plan.sum.partial.in<double>(shared) + p * plan.plane_step + own.begin * plan.step;
    for (Index term = 0; term < plan.terms; ++term, from += plan.term_step) {
      if (plan.step != 1 || is_maximum) {
        for (Index j = 0; j < count; ++j)
          totals[j] = reduced(totals[j], from[j * plan.step], is_maximum);
        continue;
      }
      for (Index j = 0; j < count; j += kLanes<double>) {
        store(totals + j, load(totals + j) + load(from + j, count - j));
      }
    }
  }
  float rounded[kSumChunk];
  for (Index j = 0; j < kSumChunk; ++j) rounded[j] = static_cast<float>(totals[j]);
  write_array(buffers[plan.sum.buffer], plan.sum.type, plane * plan.size + own.begin, rounded,
              count);
}

// Arrays have types of their own, so there is one set for all.
template <class>
constexpr LoopKernels kLoopKernels = {run_loop, finish_sum};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(LoopKernels, kLoopKernels)
