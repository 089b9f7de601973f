#include "ops/product_chain/cpu/links.h"

#include "common/lists.h"
#include "ops/loop/cpu/generated.h"

namespace gradops {
namespace {

class LoopLink final : public PlannedLink {
 public:
  LoopLink(const LoopCall& whole, Index rows, const Machine& machine, ScratchLayout& layout)
      : call_(with_rows(whole, rows)),
        loop_(call_),
        kernels_(machine.kernels<LoopKernels>()),
        function_(find_function(key_of(loop_.plan.body, machine.isa.build))) {
    loop_.plan.function = function_ ? *function_ : nullptr;
    is_interpreted = !function_;
    work = 1.0 * rows * machine.vectors(whole.columns) * whole.instruction_count;
    const PlannedLoop largest(whole);
    shared_ = layout.add(largest.shared.bytes), own_ = layout.add(largest.own.bytes);
  }

  void run(const RowBlock& block) const override {
    std::byte* const shared = shared_.in<std::byte>(block.scratch);
    kernels_.run(loop_.plan, block.arrays, {0, loop_.tasks()}, shared,
                 own_.in<std::byte>(block.scratch));
    for (const SumPlan& sum : loop_.sums) {
      for (Index i = 0; i < sum.chunks(); ++i) kernels_.finish_sum(sum, block.arrays, i, shared);
    }
  }

 private:
  static LoopCall with_rows(LoopCall call, Index rows) { return call.rows = rows, call; }

  const LoopCall call_;
  PlannedLoop loop_;
  const LoopKernels& kernels_;
  const std::shared_ptr<const BodyFunction> function_;
  Region shared_, own_;
};

std::vector<Index> padded_rows(Index count, Index step) {
  std::vector<Index> rows(round_up(count, kRowUnit));
  for (Index r = 0; r < count; ++r) rows[r] = r * step;
  pad_rows(rows.data(), count);
  return rows;
}

class MatrixProduct final : public PlannedLink {
 public:
  MatrixProduct(const ProductChainCall& chain, const ProductLink& link, Index rows,
                const Machine& machine, ScratchLayout& layout)
      : link_(link),
        gemm_(widening_gemm(machine)),
        sums_rows_(link.kind == ProductLink::Kind::kSumOfProducts) {
    const Matrices &a = chain.arrays[link.operands[0]], &b = chain.arrays[link.operands[1]],
                   &c = chain.arrays[link.results[0]];
    const Index tallest = sums_rows_ ? a.columns : chain.block_rows;
    Panels panels =
        fastest_panels(1, tallest, sums_rows_ ? chain.block_rows : a.columns, b.columns, gemm_);
    packed_ = layout.add(panels.elements() * sizeof(float));
    panel_sums_ = round_up(tallest, kRowUnit) * panels.width;
    sums_ = layout.add((sums_rows_ ? panels.count : 1) * panel_sums_ * sizeof(float));

    height_ = sums_rows_ ? a.columns : rows, panels.depth = sums_rows_ ? rows : a.columns;
    a_step_ = sums_rows_ ? a.row_step : a.column_step;
    a_rows_ = padded_rows(height_, sums_rows_ ? a.column_step : a.row_step);
    c_rows_ = padded_rows(height_, c.row_step);
    for (Index term = 0; term < panels.depth; term += kGemmDepth) {
      runs_.push_back({term * a_step_, min(kGemmDepth, panels.depth - term)});
    }
    pack_ = {.panels = panels,
             .bands = {&kOnlyBand, 1},
             .first = 0,
             .band_step = 0,
             .rows = panels.depth,
             .row_step = b.row_step,
             .period = b.columns,
             .column_step = b.column_step,
             .period_step = 0,
             .set_step = 0,
             .band_block = 1,
             .band_blocks = 1,
             .zero_rows = 0,
             .panel_block = panels.count};
    work = 1.0 * height_ * panels.depth * machine.vectors(b.columns);
  }

  void run(const RowBlock& block) const override {
    const Panels& panels = pack_.panels;
    float* const packed = packed_.in<float>(block.scratch);
    if (sums_rows_ || block.is_first)
      gemm_.pack_b(pack_, block.arrays[link_.operands[1]], packed, 0);
    PrefetchStream nothing;
    for (Index panel = 0; panel < panels.count; ++panel) {
      const Range columns = panels.columns_of(panel);
      const Index vectors = ceil_div(columns.size(), gemm_.lanes);
      float* const sums = sums_.in<float>(block.scratch) + sums_rows_ * panel * panel_sums_;
      const bool is_finished = !sums_rows_ || block.is_last;
      float* const c = static_cast<float*>(block.arrays[link_.results[0]]) + columns.begin;
      const Product product{.a = block.arrays[link_.operands[0]],
                            .rows = a_rows_.data(),
                            .a_step = a_step_,
                            .runs = list_of(runs_),
                            .b = packed + panels.offset(0, panel),
                            .b_step = vectors * gemm_.lanes,
                            .earlier = sums_rows_ && !block.is_first ? sums : nullptr,
                            .epilogue = {},
                            .c = is_finished ? c : nullptr,
                            .c_rows = c_rows_.data(),
                            .columns = columns.size(),
                            .ahead = &nothing};
      multiply_deep(gemm_, product, height_, vectors, sums);
    }
  }

 private:
  static constexpr Index kOnlyBand = 0;
  const ProductLink& link_;
  const Gemm& gemm_;
  const bool sums_rows_;
  PackPlan pack_ = {};
  Index height_, a_step_, panel_sums_;
  std::vector<Index> a_rows_, c_rows_;
  std::vector<TermRun> runs_;
  Region packed_, sums_;
};

}  // namespace

std::unique_ptr<PlannedLink> plan_link(const ProductChainCall& chain, const ProductLink& link,
                                       Index rows, const Machine& machine, ScratchLayout& layout) {
  if (link.loop) return std::make_unique<LoopLink>(*link.loop, rows, machine, layout);
  return std::make_unique<MatrixProduct>(chain, link, rows, machine, layout);
}

}  // namespace gradops
