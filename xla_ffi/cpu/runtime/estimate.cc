#include "cpu/runtime/estimate.h"

#include <algorithm>
#include <cmath>

namespace gradops {
namespace {

struct Rate {
  const char* kind;
  double Work::* amount;
  double nanoseconds;
};

// `make bench-fit` prints these.
constexpr double kWake = 6000;
constexpr Rate kCallerRates[] = {
    {"calls", &Work::calls, 1400},
    {"wakes", &Work::wakes, kWake},
    {"convolutions", &Work::convolutions, 7900},
    {"taps", &Work::taps, 17},
};
constexpr Rate kTaskRates[] = {
    {"bytes", &Work::bytes, 0.015},
    {"copies", &Work::copies, 1.6},
    {"transposes", &Work::transposes, 0.18},
    {"singles", &Work::singles, 1.0},
    {"rows", &Work::rows, 27},
    {"packs", &Work::packs, 3.1},
    {"products", &Work::products, 0.26},
    {"pool_cycles", &Work::pool_cycles, 0.39},
};

// How many times faster than one thread. Threads wake one after another, so short work ends before
// most have started. _dropin/costs.py says the same of XLA's work.
double speed_up(double nanoseconds, Index tasks, Index threads) {
  const double turns = ceil_div(max(tasks, 1), threads);
  return std::max(1.0, std::min(tasks / turns, std::sqrt(nanoseconds / kWake)));
}

}  // namespace

void Work::repeat(double times) {
  for (const Rate& rate : kTaskRates) this->*rate.amount *= times;
}

std::map<std::string, double> work_rates() {
  std::map<std::string, double> rates;
  for (const Rate& rate : kCallerRates) rates[rate.kind] = rate.nanoseconds;
  for (const Rate& rate : kTaskRates) rates[rate.kind] = rate.nanoseconds;
  return rates;
}

Estimate estimate(Work work, Index tasks, const Machine& machine) {
  double alone = 0;
  for (const Rate& rate : kTaskRates) alone += work.*rate.amount * rate.nanoseconds;
  const double threads = speed_up(alone, tasks, machine.threads);
  work.calls = 1, work.wakes = threads - 1;

  Estimate result;
  const auto add = [&](const Rate& rate, double amount) {
    result.work[rate.kind] = amount;
    result.nanoseconds += amount * rate.nanoseconds;
  };
  for (const Rate& rate : kCallerRates) add(rate, work.*rate.amount);
  for (const Rate& rate : kTaskRates) add(rate, work.*rate.amount / threads);
  return result;
}

Estimate estimate_by_bytes(const Call& call, const Machine& whole_machine) {
  double bytes = 0;
  for (const auto* buffers : {&call.operands, &call.results}) {
    for (const Buffer& own : *buffers) bytes += 1.0 * product(own.shape) * dtype_bytes(own.dtype);
  }
  const Machine machine = whole_machine.for_moving(bytes / element_bytes(whole_machine.element));
  const double stored = bytes / 2 / machine.isa.vector_bytes;
  return estimate({.bytes = bytes, .copies = stored}, machine.threads, machine);
}

}  // namespace gradops
