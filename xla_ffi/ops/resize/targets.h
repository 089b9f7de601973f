// The FFI target of resizing.
#pragma once

#include "common/handler.h"
#include "ops/resize/call.h"

namespace gradops {

extern const Target<ResizeCall> kResize;

}  // namespace gradops
