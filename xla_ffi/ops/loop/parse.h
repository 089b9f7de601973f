// The checks of a loop that hold wherever it stands.
#pragma once

#include <string>

#include "common/call.h"
#include "ops/loop/call.h"

namespace gradops {

LoopType checked_loop_type(const char* name, DType dtype);

// Reads the attributes `code`, `result_values` and `maxima`, whose names start with `prefix`, into
// a loop that has its arrays.
void add_program(LoopCall& loop, const Call& call, const std::string& prefix);

}  // namespace gradops
