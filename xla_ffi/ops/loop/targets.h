// The FFI target of fused loops.
#pragma once

#include "common/handler.h"
#include "ops/loop/call.h"

namespace gradops {

extern const Target<LoopCall> kFusedLoop;

}  // namespace gradops
