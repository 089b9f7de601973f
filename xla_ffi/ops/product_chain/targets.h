// The FFI target of product chains.
#pragma once

#include "common/handler.h"
#include "ops/product_chain/call.h"

namespace gradops {

extern const Target<ProductChainCall> kProductChain;

}  // namespace gradops
