// A checked call of a product chain: matrix products and loops, its links, that run one after
// another on each block of rows, for each matrix of a batch. In attention the rows are the queries,
// and the scores exist only for one block.
//
// The numbers in this file, and these attributes, are a stored format:
//
//   batch, rows, block_rows   the sizes of the batch's axes, the rows, and how many go at a time
//   matrices                  for each operand and then result, the first five members of Matrices,
//                             and its step along each axis of the batch
//   inner_columns             of each inner array, which is float32 and has one block's rows
//   links                     each link's Kind
//   linkI_operands            and linkI_results: places among the operands, results and inner
//   arrays linkI_code                and linkI_result_values and linkI_maxima: those of a loop
#pragma once

#include <memory>
#include <vector>

#include "common/call.h"
#include "ops/loop/call.h"

namespace gradops {

inline constexpr Index kMostProductLinks = 32, kMostProductArrays = 128, kMostBatchAxes = 6,
                       kMostProductRows = 384;

// One for each entry of the batch, as they lie in an array. A step of 0 broadcasts.
struct Matrices {
  Index height;  // 0 if they have the chain's rows, and so are cut into blocks
  Index columns, first, row_step, column_step;
  Index batch_steps[kMostBatchAxes] = {};
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  bool is_inner = false;
  bool is_cut() const { return height == 0; }
};

struct ProductLink {
  enum class Kind {
    kLoop,           // its arrays are cut. A result of one column is a row's sum or maximum.
    kProduct,        // c = a b, where b is not cut
    kSumOfProducts,  // c = transpose(a) b, where c is not cut
  } kind;
  Shape operands, results;
  // For a whole block. Its buffers are places among the chain's arrays.
  std::shared_ptr<LoopCall> loop = {};
};

struct ProductChainCall {
  Shape batch;
  Index rows, block_rows;
  std::vector<Matrices> arrays = {};
  std::vector<ProductLink> links = {};
};

}  // namespace gradops
