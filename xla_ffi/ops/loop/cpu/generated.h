// Generated code for loops: what the generator is told, and where the handler finds its functions.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/call.h"
#include "cpu/runtime/isa.h"
#include "ops/loop/cpu/body.h"

namespace gradops {

// Equal for bodies that one function can run.
std::string key_of(const Body& body, Build build);

// A body as primitive steps, each with a name and its arguments. llvm_ir.py says what they mean.
using Trace = std::vector<std::pair<std::string, std::vector<Index>>>;
Trace trace_of(const Body& body);

// The key and the trace of a call's body.
std::pair<std::string, Trace> describe_loop(const Call& call, Build build);

// Null if there is none. The function is not dropped while the result is held.
std::shared_ptr<const BodyFunction> find_function(const std::string& key);

void add_function(const std::string& key, BodyFunction function);

// Keeps this many: those that were found last, and beyond that any that are running. Returns the
// keys of the others, whose code may then be freed. Their loops are interpreted from then on.
std::vector<std::string> keep_functions(Index count);

}  // namespace gradops
