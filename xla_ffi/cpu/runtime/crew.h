// The threads that we have borrowed from pools, for all calls together.
//
// To wake a thread takes as long as a small layer. So a worker that has finished stays for a
// moment, and the next call finds it awake. Meanwhile its pool cannot use it, so it leaves soon.
#pragma once

#include <chrono>
#include <memory>

#include "cpu/runtime/parallel_for.h"
#include "cpu/runtime/tuning.h"

namespace gradops {

using Clock = std::chrono::steady_clock;

// How long a thread waits awake for the last tasks of a call.
inline constexpr std::chrono::microseconds kLongestSpin{200};
// And then for the next call: about as long as it would take to wake all of them again.
std::chrono::nanoseconds stay_among(Index threads);
// However many calls follow, a worker goes back to its pool after this, for what is queued there.
inline constexpr std::chrono::milliseconds kLongestShift{10};

// How many threads of this process can run at one time.
Index usable_cores();

class Job {
 public:
  virtual void work() noexcept = 0;
  virtual bool is_done() const noexcept = 0;

 protected:
  ~Job() = default;
};

// Has one more thread work on the job, unless every core is taken. The pool may start it late.
// `number` counts the job's workers, so that those who look at one time look in different places.
bool bring_in(const ThreadPool& pool, std::shared_ptr<Job> job, Index number) noexcept;

// Counts the calling thread among those that take a core.
struct OnDuty {
  OnDuty();
  ~OnDuty();
};

// Returns whether the condition came to hold.
bool spin_until(Clock::time_point deadline, auto condition) {
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    // Leaves the core to its other hardware thread.
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  return true;
}

}  // namespace gradops
