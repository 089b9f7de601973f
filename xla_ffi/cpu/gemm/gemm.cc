#include "cpu/gemm/gemm.h"

namespace gradops {

const Gemm& fastest_gemm(const Machine& machine) {
  return *machine.isa.gemm[static_cast<int>(machine.element)];
}

const Gemm& widening_gemm(const Machine& machine) {
  const Gemm& fastest = fastest_gemm(machine);
  return fastest.packed == fastest.accumulator ? fastest : machine.kernels<Gemm>();
}

void widen_array(void* to, const void* from, Index count, const Machine& machine) {
  widening_gemm(machine).pack_a(to, count, from, count, 1, 1, count);
}

Panels make_panels(Index sets, Index depth, Index columns, Index most_vectors, const Gemm& gemm) {
  const Index vectors = ceil_div(columns, gemm.lanes);
  // A panel of one vector waits for its loads. Panels of three, not two, may avoid leaving one.
  if (most_vectors == 2 && gemm.panel_vectors == 2 && vectors % 2 == 1 && vectors % 3 != 1)
    most_vectors = 3;
  const Index width = even_piece(vectors, most_vectors) * gemm.lanes;
  return {sets, depth, columns, width, ceil_div(columns, width), vectors * gemm.lanes};
}

Panels fastest_panels(Index sets, Index rows, Index depth, Index columns, const Gemm& gemm) {
  const Panels usual = make_panels(sets, depth, columns, gemm.panel_vectors, gemm);
  // A panel that is wider than usual must be shallower, to stay in L1.
  if (gemm.panel_vectors < 3 && depth > kGemmDepth / 2) return usual;
  const Panels of_three = make_panels(sets, depth, columns, 3, gemm);
  return term_time(rows, of_three, gemm) < term_time(rows, usual, gemm) ? of_three : usual;
}

double term_time(Index rows, const Panels& panels, const Gemm& gemm) {
  const auto of_panel = [&](Index panel) {
    const Index vectors = ceil_div(panels.columns_of(panel).size(), gemm.lanes);
    const Index height = gemm.tile_rows[vectors], loads = height + vectors + 1;
    // A core starts as many loads as multiply-adds in a cycle. Even hidden loads cost a little.
    return ceil_div(rows, height) * (max(height * vectors, loads) + loads / 8.0);
  };
  return (panels.count - 1) * of_panel(0) + of_panel(panels.count - 1);
}

Index count_terms(Index rows, Index depth, Index panels, const Panels& layout, const Gemm& gemm) {
  return ceil_div(rows, gemm.tile_rows[layout.width / gemm.lanes]) * depth * panels /
         gemm.terms_per_step;
}

void multiply_deep(const Gemm& gemm, const Product& product, Index rows, Index vectors,
                   void* partial) {
  Product part = product;
  part.c = partial;
  part.c_rows = nullptr;
  part.epilogue = {};
  for (Index begin = 0;;) {
    Index end = begin, depth = 0;
    while (end < product.runs.size && depth < kGemmDepth) depth += product.runs[end++].length;
    part.runs = product.runs.slice({begin, end});
    if (end == product.runs.size) break;
    gemm.multiply(part, rows, vectors);
    part.b = advance(part.b, depth * part.b_step * element_bytes(gemm.packed));
    part.earlier = partial;
    begin = end;
  }
  part.epilogue = product.epilogue;
  if (product.c) part.c = product.c, part.c_rows = product.c_rows;
  gemm.multiply(part, rows, vectors);
}

}  // namespace gradops
