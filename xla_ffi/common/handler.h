// How an operator family offers its FFI targets to a backend. No file lists them all: each family
// registers its own as the library loads, and a backend lacks a target that nobody registered.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "common/call.h"
#include "common/call_counts.h"

namespace gradops {

// A name that programs call, and the parser that turns such a call into an operation of type Op or
// throws std::invalid_argument. Exported programs hold the name and its attributes, so a released
// target keeps both: a change is an optional attribute, or a new version beside it.
template <class Op>
struct Target {
  const char* name;
  Op (*parse)(const Call&);
  // The float type whose kernels serve the call. Its other arrays may have any that it checks.
  Element (*element)(const Call&) = result_element;
};

// How long a call would take on a CPU, and the amounts of work, by kind, that this is the time of.
struct Estimate {
  double nanoseconds = 0;
  std::map<std::string, double> work = {};  // one thread's share
};

// What a call would run as.
struct Plan {
  KernelName kernel;
  // Device memory that it would like as a last result, if its target takes that.
  std::optional<Index> workspace_bytes = {};
  Index tasks = 0, scratch_bytes = 0;  // on the CPU, where a family reports them
  Estimate estimate = {};
};

// One target on one backend, whose Context says where a call runs.
template <class Context>
struct Handler {
  const char* target;
  std::function<Plan(const Call&, const Context&)> plan;
  std::function<KernelName(Call&, const Context&)> run;
  CallCounts counts = {};
};

// Never destroyed: XLA's threads may still be in a handler when the process exits.
template <class Context>
std::deque<Handler<Context>>& handlers() {
  static auto* const all = new std::deque<Handler<Context>>;
  return *all;
}

template <class Context>
void add_handler(const char* target, decltype(Handler<Context>::plan) plan,
                 decltype(Handler<Context>::run) run) {
  Handler<Context>& handler = handlers<Context>().emplace_back();
  handler.target = target, handler.plan = std::move(plan), handler.run = std::move(run);
}

// Null if the backend lacks the target.
template <class Context>
Handler<Context>* find_handler(std::string_view target) {
  for (Handler<Context>& handler : handlers<Context>()) {
    if (handler.target == target) return &handler;
  }
  return nullptr;
}

}  // namespace gradops
