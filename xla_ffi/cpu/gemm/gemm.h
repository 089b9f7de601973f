// Matrix products: c (rows x columns) = a (rows x depth) times b (depth x columns).
//
// b is cut into panels, each a few vectors wide. A microkernel keeps a tile of c, a few rows of one
// panel, in registers, and adds a term for each step along the depth. The rows of a need not be
// evenly spaced, nor its terms or those of b adjacent, so a caller can multiply arrays in place.
#pragma once

#include "cpu/gemm/prefetch_stream.h"
#include "cpu/runtime/machine.h"

namespace gradops {

inline constexpr int kMostPanelVectors = 4;
// Every microkernel's tile has a number of rows that divides this.
inline constexpr Index kRowUnit = 24;
// The terms that are summed apart. Their part of a panel stays in cache for all rows, and their sum
// is right to 5e-6 even if they are all alike.
inline constexpr Index kGemmDepth = 384;

// `sets` matrices b, each cut into `count` panels of `width` columns. A panel is contiguous, and
// the last of a set is only as many whole vectors wide as it needs.
struct Panels {
  Index sets, depth, columns, width, count, padded_columns;
  GRADOPS_INLINE Range columns_of(Index panel) const { return piece(panel, width, columns); }
  // From the first to the last column of these panels, with the sets side by side.
  GRADOPS_INLINE Range columns_of(Range own_sets, Range panels) const {
    return {own_sets.begin * columns + panels.begin * width,
            (own_sets.end - 1) * columns + columns_of(panels.end - 1).end};
  }
  GRADOPS_INLINE Index offset(Index set, Index panel) const {
    return (set * padded_columns + panel * width) * depth;
  }
  GRADOPS_INLINE Index elements() const { return offset(sets, 0); }
};

// Where b lies before it is packed. Its depth is a list of bands of `rows` rows each. Row r of band
// i, in column c of set s, is the element at first + s * set_step + bands[i] * band_step +
//   r * row_step + c % period * column_step + c / period * period_step.
// Tasks: block of bands x block of rows x set x block of panels.
struct PackPlan {
  Panels panels;
  List<Index> bands;
  Index first, band_step, rows, row_step, period, column_step, period_step, set_step;
  Index band_block, band_blocks;
  Index zero_rows = 0;  // packed after each band, to make its length even
  Index panel_block = 1;
  Index row_block = rows;  // even, or all rows
  GRADOPS_INLINE Index packed_rows() const { return rows + zero_rows; }
  GRADOPS_INLINE Index panel_blocks() const { return ceil_div(panels.count, panel_block); }
  GRADOPS_INLINE Index row_blocks() const { return ceil_div(rows, row_block); }
  GRADOPS_INLINE Index tasks() const {
    return band_blocks * row_blocks() * panels.sets * panel_blocks();
  }

  struct Part {
    Range panels;
    Index set;
    Range rows, bands;  // the last rows include those of zeros
  };
  GRADOPS_INLINE Part part_of(Index task) const {
    Part part{piece(take_coordinate(task, panel_blocks()), panel_block, panels.count),
              take_coordinate(task, panels.sets),
              piece(take_coordinate(task, row_blocks()), row_block, rows),
              piece(task, band_block, bands.size)};
    if (part.rows.end == rows) part.rows.end += zero_rows;
    return part;
  }
};

// What becomes of finished sums before they are rounded and stored: see epilogue.h.
struct Epilogue {
  // Of the accumulator's type, one for each column and then a vector of slack; or null.
  const void* bias;
};

// Terms whose factors from a are evenly spaced.
struct TermRun {
  Index offset, length;
};

// For each row r and each column j of one panel:
//   c[c_rows[r] + j] = epilogue(earlier[r][j] + sum over runs and i < length of
//                               a[rows[r] + offset + i * a_step] * b[k * b_step + j]),
// where k counts the terms. Only if those go singly may b_step differ from the panel's width.
// There is at least one run, and none is empty. `earlier` may be null.
// `rows` and `c_rows` are padded by pad_rows. With c_rows, c is of the packed type, and only its
// first `columns` are written. Without, it is whole rows of sums, with room for the padding.
struct Product {
  const void* a;
  const Index* rows;
  Index a_step;
  List<TermRun> runs;
  const void* b;
  Index b_step;
  const void* earlier;
  Epilogue epilogue;
  void* c;
  const Index* c_rows;
  Index columns;
  PrefetchStream* ahead;
};

// Pads a list with its last entry, up to a multiple of kRowUnit.
GRADOPS_INLINE void pad_rows(Index* rows, Index count) {
  for (Index r = count; r % kRowUnit != 0; ++r) rows[r] = rows[count - 1];
}

// Row-major matrices, one after another.
struct MatrixBatch {
  Index pitch, matrix_step;
  GRADOPS_INLINE Index elements(Index count) const { return count * matrix_step; }
};

// c = a b, or c += a b, for each of `count` small float32 matrices. The rows of a and c have room
// to be rounded up to an even number, four at least, and the columns of b and c to whole vectors.
// Each sum starts from zero, so that adding blocks keeps the rounding error of a long one small.
struct BatchedProduct {
  template <class T>
  struct Matrices {
    T* data;
    MatrixBatch layout;
  };
  Matrices<const float> a, b;
  Matrices<float> c;
  Index count, rows, depth, columns;
  bool transposes_a, adds;
};

// One microkernel, with all that a planner must know of it.
struct Gemm {
  // Of the arrays that a and b come from, of a and b as the microkernel reads them, and of sums.
  Element input, packed, accumulator;
  Index lanes, panel_vectors;
  // With 2, terms go in pairs. A pair's factors are neighbours in a, the pairs 2 * a_step apart,
  // and two rows of b interleave. So runs, and the bands of b, must have even lengths.
  Index terms_per_step;
  Index tile_rows[kMostPanelVectors + 1];  // by the vectors of a panel

  // to[r * pitch + i] = from[r * row_step + i * term_step]
  void (*pack_a)(void* to, Index pitch, const void* from, Index row_step, Index term_step,
                 Index rows, Index terms);
  void (*pack_b)(const PackPlan&, const void* from, void* packed, Index task);
  void (*multiply)(const Product&, Index rows, Index vectors);
  void (*multiply_batch)(const BatchedProduct&);  // null unless `packed` is float32
};

// The instruction set's choice for the machine's element type.
const Gemm& fastest_gemm(const Machine& machine);
// The same among those that pack into the accumulator's type, for callers that compute a.
const Gemm& widening_gemm(const Machine& machine);
// Copies `count` elements of the machine's type into the type of its sums.
void widen_array(void* to, const void* from, Index count, const Machine& machine);

Panels make_panels(Index sets, Index depth, Index columns, Index most_vectors, const Gemm& gemm);
// Those with which `rows` rows are multiplied soonest.
Panels fastest_panels(Index sets, Index rows, Index depth, Index columns, const Gemm& gemm);
// The time of one term for `rows` rows and all columns of a set, in multiply-adds.
double term_time(Index rows, const Panels& panels, const Gemm& gemm);

// About how many terms the microkernel's tiles have in all, over `panels` panels.
Index count_terms(Index rows, Index depth, Index panels, const Panels& layout, const Gemm& gemm);

// A product of any depth, whose runs end at each multiple of kGemmDepth terms. `partial` has room
// for the padded rows of c, and keeps the result if the product's c is null.
void multiply_deep(const Gemm& gemm, const Product& product, Index rows, Index vectors,
                   void* partial);

}  // namespace gradops
