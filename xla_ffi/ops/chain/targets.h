// The FFI target of chains.
#pragma once

#include "common/handler.h"
#include "ops/chain/call.h"

namespace gradops {

extern const Target<ChainCall> kChain;

}  // namespace gradops
