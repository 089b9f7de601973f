// Estimates how long a call takes: its planner counts the work, and a table gives the rates.
#pragma once

#include "common/handler.h"
#include "cpu/runtime/machine.h"

namespace gradops {

// Most kinds count vectors, so that one table of rates serves every vector width.
struct Work {
  // On the caller's thread, before any task starts.
  double calls = 0, wakes = 0;
  double convolutions = 0, taps = 0;  // that are planned

  double bytes = 0;        // of operands and results
  double copies = 0;       // vectors that are staged or stored
  double transposes = 0;   // elements that change layout, a vector at a time
  double singles = 0;      // elements that are moved one at a time
  double rows = 0;         // short runs of memory that are started
  double packs = 0;        // vectors of packed weights, or of their gradient's partial sums
  double products = 0;     // vector multiply-adds
  double pool_cycles = 0;  // as the pools' planner counts them

  // Multiplies the work of the tasks.
  void repeat(double times);
};

// Nanoseconds, by the kinds' names.
std::map<std::string, double> work_rates();

// For work that is cut into equal tasks, and shared by `machine`'s threads.
Estimate estimate(Work work, Index tasks, const Machine& machine);

// For a call that does little but read its operands and write its results.
Estimate estimate_by_bytes(const Call& call, const Machine& machine);

}  // namespace gradops
