// The FFI targets of convolution.
#pragma once

#include "common/handler.h"
#include "ops/conv/call.h"

namespace gradops {

extern const Target<ConvCall> kConvForward, kConvInputGrad;
extern const Target<WeightGradCall> kConvWeightGrad;
extern const Target<BackwardCall> kConvBackward;

}  // namespace gradops
