#include "cpu/runtime/crew.h"

#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <fstream>
#include <new>
#include <thread>

#include "cpu/runtime/recording.h"

namespace gradops {
namespace {

// Where one worker waits for its next job.
struct alignas(kCacheLine) Seat {
  enum State { kEmpty, kWaiting, kReserved, kServed };
  bool change(State from, State to) {
    return state.load(std::memory_order_relaxed) == from && state.compare_exchange_strong(from, to);
  }
  std::atomic<State> state{kEmpty};
  std::shared_ptr<Job> job;
};

constexpr Index kSeats = 256;
// Never destroyed: a worker may still be waiting when the process exits.
Seat* const seats = new Seat[kSeats];
// Callers, and workers from when they are scheduled until they leave.
alignas(kCacheLine) std::atomic<Index> on_duty{0};

// Null if none comes in time.
std::shared_ptr<Job> wait_for_next(const Job& last, Seat& seat, Index threads) {
  if (!seat.change(Seat::kEmpty, Seat::kWaiting)) return nullptr;
  const auto is_served = [&] { return seat.state.load() == Seat::kServed; };
  spin_until(Clock::now() + kLongestSpin, [&] { return is_served() || last.is_done(); });
  spin_until(Clock::now() + stay_among(threads), is_served);
  // It cannot leave while a caller is handing it a job.
  while (!is_served() && !seat.change(Seat::kWaiting, Seat::kReserved)) std::this_thread::yield();
  std::shared_ptr<Job> job = std::move(seat.job);
  seat.state.store(Seat::kEmpty);
  return job;
}

void work_a_shift(std::shared_ptr<Job> job, Seat& seat, Index threads) {
  const Clock::time_point end = Clock::now() + kLongestShift;
  while (job) {
    job->work();
    job = Clock::now() < end ? wait_for_next(*job, seat, threads) : nullptr;
  }
  --on_duty;
}

bool wake(const ThreadPool& pool, const std::shared_ptr<Job>& job, Seat& seat) {
  const Clock::time_point start = Clock::now();
  try {
    pool.schedule([job, &seat, start, threads = min(pool.threads, pool.cores)] {
      record_wake(&Wakes::delays, Clock::now() - start);
      work_a_shift(job, seat, threads);
    });
  } catch (const std::bad_alloc&) {
    return false;  // Unwinding would pull the job from under the workers already running.
  }
  record_wake(&Wakes::costs, Clock::now() - start);
  return true;
}

Index ask_for_cores() {
  Index cores = std::thread::hardware_concurrency();
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(getpid(), sizeof set, &set) == 0) cores = CPU_COUNT(&set);
  // A container may see all of the machine's cores, and have the time of a few.
  if (Index quota, period; std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) {
    cores = min(cores, ceil_div(quota, period));
  }
#endif
  return max(cores, 1);
}

}  // namespace

std::chrono::nanoseconds stay_among(Index threads) {
  return std::chrono::microseconds(30) * std::bit_width(static_cast<std::uint64_t>(threads));
}

Index usable_cores() {
  static const Index cores = ask_for_cores();
  return cores;
}

bool bring_in(const ThreadPool& pool, std::shared_ptr<Job> job, Index number) noexcept {
  const Index count = min(min(pool.threads, pool.cores), kSeats);
  for (Index i = 0; i < count; ++i) {
    Seat& seat = seats[(number + i) % count];
    if (seat.change(Seat::kWaiting, Seat::kReserved)) {
      seat.job = std::move(job);
      seat.state.store(Seat::kServed);
      return true;
    }
  }
  if (on_duty.load(std::memory_order_relaxed) >= pool.cores) return false;
  if (on_duty++ < pool.cores && wake(pool, job, seats[number % count])) return true;
  --on_duty;
  return false;
}

OnDuty::OnDuty() { ++on_duty; }
OnDuty::~OnDuty() { --on_duty; }

}  // namespace gradops
