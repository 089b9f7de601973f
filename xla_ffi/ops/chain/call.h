// A checked call of a chain: calls of other targets, its links, that run one after another on each
// band of the images. What passes between them is then in the cache, and need never be whole.
//
// The numbers in this file, and these attributes, are a stored format:
//
//   links, cuts          each link's LinkKind, and each array's Cut
//   bands, slices        see ChainCall
//   inner_dtypes         the DType of each inner array, whose shape is `innerI_shape`
//   linkI_operands       and linkI_results: places among the arrays
//   linkI_NAME           the link's attribute NAME, for whole arrays
//
// The arrays are the call's operands, its results, and then the inner ones, which only links see.
#pragma once

#include <string>
#include <vector>

#include "common/call.h"

namespace gradops {

inline constexpr Index kMostLinks = 16, kMostChainArrays = 256, kMostBands = 1 << 16;

enum class LinkKind { kLoop, kForward, kInputGrad, kWeightGrad };
inline constexpr const char* kLinkTargets[] = {"gradops_fused_loop_v1", "gradops_conv_forward_v1",
                                               "gradops_conv_input_grad_v1",
                                               "gradops_conv_weight_grad_v1"};

// What a band gets of an array.
enum class Cut {
  kWhole,    // all of it. Such a result is a float32 sum, to which each band adds.
  kByImage,  // (1, images, ...): an operand alone
  kByRow,    // (1, images, rows, ...)
};
inline constexpr int kImageAxis = 1, kRowAxis = 2;

struct ChainArray {
  Buffer buffer;
  Cut cut;
  bool is_inner = false;
  Index rows() const { return buffer.shape[kRowAxis]; }
};

struct Link {
  LinkKind kind;
  std::string prefix;  // of its attributes
  Shape operands, results;
  // How its operands' rows give its results'. For a loop, both are the same.
  Axis axis;
};

struct ChainCall {
  const Call& attributes;
  std::vector<ChainArray> arrays;
  std::vector<Link> links;
  // A band is some whole images, or if there are more bands than those, some rows of one. A slice
  // is consecutive bands, whose sums are added in their order.
  Index images, bands, slices;
};

}  // namespace gradops
