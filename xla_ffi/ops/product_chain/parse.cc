// Checks calls of a product chain.
#include "ops/loop/parse.h"

#include <algorithm>

#include "common/lists.h"
#include "ops/product_chain/targets.h"

namespace gradops {
namespace {

using Kind = ProductLink::Kind;
constexpr Index kMembers = 5, kMostColumns = 1 << 24;

// So each element is written once.
bool is_dense(const std::vector<Index>& sizes, const std::vector<Index>& steps, Index elements) {
  std::vector<std::pair<Index, Index>> axes;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1) axes.emplace_back(steps[i], sizes[i]);
  }
  std::ranges::sort(axes);
  Index inside = 1;
  for (const auto& [step, size] : axes) {
    if (step != inside) return false;
    inside *= size;
  }
  return inside == elements;
}

Matrices checked_matrices(const ProductChainCall& chain, Shape numbers, const Buffer& buffer,
                          bool is_result) {
  Matrices own{numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]};
  own.data = buffer.data, own.dtype = buffer.dtype;
  std::vector<Index> sizes{own.is_cut() ? chain.rows : own.height, own.columns},
      steps{own.row_step, own.column_step};
  for (Index i = 0; i < chain.batch.size; ++i) {
    sizes.push_back(chain.batch[i]);
    steps.push_back(own.batch_steps[i] = numbers[kMembers + i]);
  }
  check_reach("an array", buffer.shape, own.first, list_of(sizes), list_of(steps));
  require(max(own.height, own.columns) <= kMostColumns, "a matrix may have ", kMostColumns,
          " columns, and as many rows unless it is cut");
  require(!is_result || is_dense(sizes, steps, product(buffer.shape)),
          "a result's matrices must fill it, and not overlap");
  return own;
}

// Rows start on a cache line, and in different sets of the cache.
Index inner_pitch(Index columns) { return columns == 1 ? 1 : (ceil_div(columns, 16) | 1) * 16; }

void add_arrays(ProductChainCall& chain, const Call& call) {
  const Shape numbers = call.integers("matrices");
  const Shape inner = call.has("inner_columns") ? call.integers("inner_columns") : Shape{};
  const Index each = kMembers + chain.batch.size, given = std::ssize(call.operands),
              outer = given + std::ssize(call.results);
  require(numbers.size == each * outer && outer + inner.size <= kMostProductArrays, "matrices has ",
          numbers.size, " entries; it needs ", each, " for each operand and result, of at most ",
          kMostProductArrays, " arrays");
  for (Index i = 0; i < outer; ++i) {
    const Buffer& buffer = i < given ? call.operands[i] : call.results[i - given];
    chain.arrays.push_back(
        checked_matrices(chain, numbers.slice(piece(i, each, numbers.size)), buffer, i >= given));
  }
  for (const Index columns : inner) {
    require(1 <= columns && columns <= kMostColumns, "inner_columns is ", inner,
            "; each must be from 1 to ", kMostColumns);
    chain.arrays.push_back({0, columns, 0, inner_pitch(columns), 1});
    chain.arrays.back().is_inner = true;
  }
}

void check_product(const ProductChainCall& chain, const ProductLink& link) {
  require(link.operands.size == 2 && link.results.size == 1,
          "a product needs two operands and one result");
  const Matrices &a = chain.arrays[link.operands[0]], &b = chain.arrays[link.operands[1]],
                 &c = chain.arrays[link.results[0]];
  for (const Matrices* own : {&a, &b, &c}) {
    require(own->dtype == DType::kFloat32, "a product's array has dtype ", own->dtype,
            "; it must have float32");
  }
  const Matrices &whole = link.kind == Kind::kProduct ? b : c,
                 &cut = link.kind == Kind::kProduct ? c : b;
  require(a.is_cut() && cut.is_cut() && whole.height == a.columns && b.columns == c.columns,
          "a product's matrices do not fit together");
  require(&c != &a && &c != &b && b.row_step > 0 && c.column_step == 1,
          "a product's second factor must have its rows, and its result be new, with the columns "
          "side by side");
}

std::shared_ptr<LoopCall> checked_loop(const ProductChainCall& chain, const ProductLink& link,
                                       const Call& call, const std::string& prefix) {
  require(link.operands.size <= kMostLoopOperands && link.results.size <= kMostLoopResults,
          "a loop has too many arrays");
  const auto loop = std::make_shared<LoopCall>();
  loop->planes = 1, loop->rows = chain.block_rows, loop->columns = 1;
  for (const Shape places : {link.operands, link.results}) {
    for (const Index place : places)
      loop->columns = max(loop->columns, chain.arrays[place].columns);
  }
  const auto checked = [&](Index place, bool is_result) {
    const Matrices& own = chain.arrays[place];
    const bool is_wide = own.columns > 1;
    require(own.is_cut() && (is_wide ? own.columns == loop->columns && own.column_step == 1
                                     : own.row_step <= 1),
            "a loop's array must be cut, and have all columns side by side, or one");
    return LoopArray{place,
                     checked_loop_type("a loop's array", own.dtype),
                     true,
                     is_result || own.row_step > 0,
                     own.columns == loop->columns,
                     own.row_step};
  };
  for (const Index place : link.operands)
    loop->operands[loop->operand_count++] = checked(place, false);
  for (const Index place : link.results) loop->results[loop->result_count++] = checked(place, true);
  add_program(*loop, call, prefix);
  return loop;
}

void add_links(ProductChainCall& chain, const Call& call) {
  const Shape kinds = call.integers("links");
  require(1 <= kinds.size && kinds.size <= kMostProductLinks, "links has ", kinds.size,
          " entries; it must have from 1 to ", kMostProductLinks);
  const Index count = std::ssize(chain.arrays), given = std::ssize(call.operands);
  std::vector<bool> is_written(count);
  for (Index i = 0; i < kinds.size; ++i) {
    require(0 <= kinds[i] && kinds[i] <= static_cast<Index>(Kind::kSumOfProducts),
            "links has the unknown entry ", kinds[i]);
    const std::string prefix = "link" + std::to_string(i) + "_";
    ProductLink link{static_cast<Kind>(kinds[i]), call.integers((prefix + "operands").c_str()),
                     call.integers((prefix + "results").c_str())};
    for (const Index place : link.operands) {
      require(0 <= place && place < count &&
                  (place < given || (is_written[place] && chain.arrays[place].is_cut())),
              "link ", i, " reads array ", place, ", which is a sum or has not been written");
    }
    require(link.results.size > 0, "link ", i, " has no result");
    for (const Index place : link.results) {
      require(
          given <= place && place < count && (chain.arrays[place].is_inner || !is_written[place]),
          "link ", i, " writes array ", place, ", which is not inner, nor a new result");
      is_written[place] = true;
    }
    if (link.kind == Kind::kLoop) {
      link.loop = checked_loop(chain, link, call, prefix);
    } else {
      check_product(chain, link);
    }
    chain.links.push_back(link);
  }
  require(std::ranges::count(is_written, true) == count - given,
          "no link writes one of the arrays");
}

ProductChainCall product_chain(const Call& call) {
  call.check_counts({1, kMostProductArrays}, {1, kMostProductArrays});
  ProductChainCall chain{call.integers("batch"), call.integer("rows"), call.integer("block_rows")};
  check_shape("batch", chain.batch, 1, kMostBatchAxes);
  require(1 <= chain.block_rows && chain.block_rows <= min(chain.rows, kMostProductRows),
          "block_rows is ", chain.block_rows, "; it must be from 1 to rows, and at most ",
          kMostProductRows);
  add_arrays(chain, call);
  add_links(chain, call);
  return chain;
}

}  // namespace

constinit const Target<ProductChainCall> kProductChain{
    "gradops_product_chain_v1", product_chain, [](const Call&) { return Element::kFloat32; }};

}  // namespace gradops
