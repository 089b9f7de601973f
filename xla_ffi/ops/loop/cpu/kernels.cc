// A fused loop's tasks: for each tile, point the slots at their values, and run the steps.
#include "cpu/simd/define_kernels.h"
#include "cpu/simd/long_sum.h"
#include "cpu/simd/prefetch.h"
#include "ops/loop/cpu/slots.h"

namespace gradops::GRADOPS_ISA {

// In elements. The hardware's own prefetching leaves a loop several times slower.
constexpr Index kLookahead = 512;

// A list with room for an item for each of a loop's arrays.
template <class T>
struct ArrayList {
  T items[kMostLoopOperands + kMostLoopResults];
  int size = 0;
  GRADOPS_INLINE void add(T item) { items[size++] = item; }
  GRADOPS_INLINE const T* begin() const { return items; }
  GRADOPS_INLINE const T* end() const { return items + size; }
};

class Worker {
 public:
  Worker(const LoopPlan& plan, std::byte* shared, std::byte* scratch)
      : plan_(plan), shared_(shared), scratch_(scratch) {
    for (Index slot = 0; slot < plan.slot_count; ++slot) slots_[slot] = tile_of(slot);
    for (const SlotArray& operand : plan.operands) {
      filled_from_[operand.slot] = -1;
      // What a ragged tile leaves out is computed too, and must not be slow subnormals.
      fill_tile(tile_of(operand.slot), Floats{});
    }
    for (const auto& [slot, bits] : plan.constants) {
      fill_tile(tile_of(slot), (Floats)(FloatBits{} + bits));
    }
    for (const SlotArray& operand : plan.operands) {
      sort_into(operand.spread == Spread::kByRow ? row_operands_ : copied_operands_, operand);
    }
    for (const SlotArray& result : plan.results) sort_into(copied_results_, result);
  }

  void run(Index task) {
    block_ = take_coordinate(task, plan_.blocks);
    columns_ = piece(block_, plan_.block_columns, plan_.columns);
    slice_ = task;
    const Range rows = piece(take_coordinate(task, plan_.slices), plan_.slice_rows, plan_.rows);
    plane_ = task;
    for (const SlotArray& operand : plan_.operands) prepare_operand(operand);
    for (const SlotArray& result : plan_.results) prepare_result(result, rows);
    if (plan_.blocks == 1) {
      run_through(rows.begin, rows.size() * plan_.columns);
    } else {
      for (Index row = rows.begin; row < rows.end; ++row) run_through(row, columns_.size());
    }
    flush_column_sums();
  }

 private:
  // Where a tile starts: in its plane, and in the copies of a row. Then the rows that it covers.
  struct Place {
    Index offset, row, in_copies;
    TileRows rows;
  };

  float* tile_of(Index slot) const {
    return plan_.tiles.in<float>(scratch_) + slot * (kTile + kLanes<float>);
  }
  float* row_copies_of(const SlotArray& array) const {
    return array.row_copies.in<float>(scratch_);
  }
  Index copies_length() const { return plan_.period + kTile; }
  double* column_totals(const SlotArray& sum) const {
    return sum.partial.in<double>(shared_) + slice_ * plan_.columns + columns_.begin;
  }
  double* row_totals(const SlotArray& sum, Index row) const {
    return sum.partial.in<double>(shared_) + (plane_ * plan_.rows + row) * plan_.blocks + block_;
  }

  void sort_into(ArrayList<const SlotArray*>& copied, const SlotArray& array) {
    if (array.spread == Spread::kByColumn) {
      by_column_.add(slots_ + array.slot);
    } else if (array.spread == Spread::kEverywhere && array.is_direct) {
      direct_.add(slots_ + array.slot);
    } else if (array.spread != Spread::kByPlane) {
      copied.add(&array);
    }
  }

  // Whether the slot must be filled again to hold the array's elements from `offset` on.
  bool refills(const SlotArray& operand, Index offset) {
    if (filled_from_[operand.slot] == offset) return false;
    filled_from_[operand.slot] = offset;
    return true;
  }

  void fill_slot(const SlotArray& operand, Index offset) {
    if (!refills(operand, offset)) return;
    with_elements(operand, offset, [&](const auto* from) {
      fill_tile(tile_of(operand.slot), load_to_all_lanes(from));
    });
  }

  void prepare_operand(const SlotArray& operand) {
    const Index first = plane_ * operand.plane_step;
    if (operand.spread == Spread::kByPlane) fill_slot(operand, first);
    if (operand.spread != Spread::kByColumn || !refills(operand, first + columns_.begin)) return;
    for (Index i = 0; i < copies_length(); i += columns_.size()) {
      read_array(row_copies_of(operand) + i, operand, first + columns_.begin,
                 min(columns_.size(), copies_length() - i));
    }
  }

  void prepare_result(const SlotArray& result, Range rows) {
    if (result.spread == Spread::kByColumn) {
      zero(row_copies_of(result), copies_length() + kLanes<float>);
      zero(column_totals(result), columns_.size());
    } else if (result.spread == Spread::kByRow) {
      for (Index row = rows.begin; row < rows.end; ++row) *row_totals(result, row) = 0;
    }
  }

  // Consecutive elements, from the start of a row's block on.
  void run_through(Index row, Index count) {
    const Index length = columns_.size(), period = plan_.period;
    const Index row_step = kTile / length, column_step = kTile % length,
                copies_step = kTile % period;
    // Each float of a column sum gets a term at most once in this many elements.
    const Index flush_at = 2 * kSumBlock * max(period, kTile);
    Place at{row * plan_.columns + columns_.begin, row, 0, {length, length, kTile}};
    const auto run_pointing_anew = [&] {
      for (const SlotArray& operand : plan_.operands) point_at_operand(operand, at);
      for (const SlotArray& result : plan_.results) point_at_result(result, at);
      interpret(plan_.steps, slots_);
      for (const SlotArray& result : plan_.results) finish_tile(result, at);
    };
    for (Index done = 0, copies_move = 0; done < count; done += kTile) {
      at.rows.count = min(count - done, kTile);
      if (done == 0 || at.rows.count < kTile) {
        run_pointing_anew();
      } else {
        run_next_tile(at, copies_move);
      }
      if ((unflushed_ += kTile) >= flush_at) flush_column_sums();
      at.offset += kTile, at.row += row_step;
      if ((at.rows.first_length -= column_step) <= 0) at.rows.first_length += length, ++at.row;
      copies_move = at.in_copies + copies_step < period ? copies_step : copies_step - period;
      at.in_copies += copies_move;
    }
  }

  // From one whole tile to the next, most slots only move on.
  GRADOPS_INLINE void run_next_tile(const Place& at, Index copies_move) {
    for (float** slot : direct_) fetch_ahead(*slot += kTile);
    for (float** slot : by_column_) *slot += copies_move;
    // Unless this tile and the last lie in one row.
    if (at.rows.first_length < kTile || at.rows.first_length + kTile > at.rows.length) {
      for (const SlotArray* operand : row_operands_) point_at_operand(*operand, at);
    }
    for (const SlotArray* operand : copied_operands_) point_at_operand(*operand, at);
    for (const SlotArray* result : copied_results_) point_at_result(*result, at);
    interpret(plan_.steps, slots_);
    for (const SlotArray* result : copied_results_) finish_tile(*result, at);
  }

  template <class E>
  GRADOPS_INLINE static void fetch_ahead(const E* tile) {
    GRADOPS_UNROLL
    for (Index i = 0; i < kTile * Index{sizeof(E)}; i += kCacheLine) {
      prefetch(address_of(tile, kLookahead) + i);
    }
  }

  GRADOPS_INLINE bool point_into(const SlotArray& array, const Place& at) {
    const bool is_direct = array.is_direct && at.rows.count == kTile;
    slots_[array.slot] =
        is_direct ? static_cast<float*>(array.data) + plane_ * array.plane_step + at.offset
                  : tile_of(array.slot);
    with_elements(array, plane_ * array.plane_step + at.offset,
                  [](const auto* tile) { fetch_ahead(tile); });
    return is_direct;
  }

  GRADOPS_INLINE void point_at_operand(const SlotArray& operand, const Place& at) {
    const Index first = plane_ * operand.plane_step;
    if (operand.spread == Spread::kByColumn) {
      slots_[operand.slot] = row_copies_of(operand) + at.in_copies;
    } else if (operand.spread == Spread::kEverywhere) {
      if (point_into(operand, at)) return;
      read_array(tile_of(operand.slot), operand, first + at.offset, at.rows.count);
    } else if (operand.spread == Spread::kByRow) {
      if (at.rows.first_length >= at.rows.count) return fill_slot(operand, first + at.row);
      filled_from_[operand.slot] = -1;
      broadcast_along_rows(tile_of(operand.slot), operand, first + at.row, at.rows);
    }
  }

  GRADOPS_INLINE void point_at_result(const SlotArray& result, const Place& at) {
    if (result.spread == Spread::kEverywhere) {
      point_into(result, at);
    } else if (result.spread == Spread::kByColumn) {
      const bool is_whole = at.rows.count == kTile;
      slots_[result.slot] = is_whole ? row_copies_of(result) + at.in_copies : tile_of(result.slot);
      if (!is_whole) fill_tile(tile_of(result.slot), Floats{});
    }
  }

  GRADOPS_INLINE void finish_tile(const SlotArray& result, const Place& at) {
    const float* const tile = tile_of(result.slot);
    if (slots_[result.slot] != tile) return;
    const Index count = at.rows.count;
    if (result.spread == Spread::kEverywhere) {
      write_array(result, plane_ * result.plane_step + at.offset, tile, count);
    } else if (result.spread == Spread::kByRow) {
      add_along_rows(row_totals(result, at.row), plan_.blocks, tile, at.rows,
                     pending_[result.slot - plan_.operands.size]);
    } else {
      float* const sums = row_copies_of(result) + at.in_copies;
      for (Index i = 0; i < count; i += kLanes<float>) {
        store(sums + i, load(sums + i) + load(tile + i, count - i));
      }
    }
  }

  void flush_column_sums() {
    if (unflushed_ == 0) return;
    unflushed_ = 0;
    for (const SlotArray& result : plan_.results) {
      if (result.spread != Spread::kByColumn) continue;
      add_row_copies(column_totals(result), columns_.size(), row_copies_of(result),
                     copies_length());
      zero(row_copies_of(result), copies_length());
    }
  }

  const LoopPlan& plan_;
  std::byte *const shared_, *const scratch_;
  float* slots_[kMostSlots];
  ArrayList<float**> direct_, by_column_;
  ArrayList<const SlotArray*> row_operands_, copied_operands_, copied_results_;
  Index filled_from_[kMostLoopOperands];
  Floats pending_[kMostLoopResults] = {};
  Index plane_ = 0, slice_ = 0, block_ = 0;  // slices are counted through all planes
  Range columns_ = {};
  Index unflushed_ = 0;
};

void run_loop(const LoopPlan& plan, Range tasks, std::byte* shared, std::byte* scratch) {
  Worker worker(plan, shared, scratch);
  for (Index task = tasks.begin; task < tasks.end; ++task) worker.run(task);
}

void finish_sum(const SumPlan& plan, Index chunk, std::byte* shared) {
  const Range own =
      piece(take_coordinate(chunk, ceil_div(plan.size, kSumChunk)), kSumChunk, plan.size);
  const Index count = own.size(), plane = chunk;
  double totals[kSumChunk];
  zero(totals, kSumChunk);
  for (Index p = plane; p < plane + plan.summed_planes; ++p) {
    const double* from =
        plan.sum.partial.in<double>(shared) + p * plan.plane_step + own.begin * plan.step;
    for (Index term = 0; term < plan.terms; ++term, from += plan.term_step) {
      if (plan.step != 1) {
        for (Index j = 0; j < count; ++j) totals[j] += from[j * plan.step];
        continue;
      }
      for (Index j = 0; j < count; j += kLanes<double>) {
        store(totals + j, load(totals + j) + load(from + j, count - j));
      }
    }
  }
  float rounded[kSumChunk];
  for (Index j = 0; j < kSumChunk; ++j) rounded[j] = static_cast<float>(totals[j]);
  write_array(plan.sum, plane * plan.size + own.begin, rounded, count);
}

// Arrays have types of their own, so there is one set for all.
template <class>
constexpr LoopKernels kLoopKernels = {kTile, run_loop, finish_sum};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(LoopKernels, kLoopKernels)
