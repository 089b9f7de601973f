// The FFI targets of padding.
#pragma once

#include "common/handler.h"
#include "ops/pad/call.h"

namespace gradops {

extern const Target<PadCall> kPad;
extern const Target<BorderSumCall> kPadValueGrad;

extern const Target<CopyPadCall> kPadWithCopies, kSumCopies;

}  // namespace gradops
