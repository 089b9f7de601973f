#include "cpu/runtime/recording.h"

#include <atomic>
#include <mutex>
#include <utility>

#include "cpu/runtime/scratch.h"

namespace gradops {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Index kOff = -1;
std::atomic<Index> threads{kOff};

struct Recording {
  std::mutex mutex;
  Clock::time_point last;
  std::vector<RecordedCall> calls;
  Wakes wakes;
};
// Never destroyed: a worker may start as the process exits.
Recording& recording = *new Recording;

double lap() {
  const std::lock_guard lock(recording.mutex);
  const Clock::time_point now = Clock::now();
  return std::chrono::nanoseconds(now - std::exchange(recording.last, now)).count();
}

}  // namespace

void start_recording(Index count) {
  lap();
  threads = count;
}

std::pair<std::vector<RecordedCall>, Wakes> stop_recording() {
  threads = kOff;
  const std::lock_guard lock(recording.mutex);
  return {std::exchange(recording.calls, {}), std::exchange(recording.wakes, {})};
}

Index recorded_threads() { return max(threads.load(std::memory_order_relaxed), 0); }

void record_wake(std::vector<double> Wakes::* list, std::chrono::nanoseconds time) noexcept {
  if (threads.load(std::memory_order_relaxed) == kOff) return;
  const std::lock_guard lock(recording.mutex);
  (recording.wakes.*list).push_back(time.count());
}

Stopwatch::Stopwatch(const char* target, const Call& call) : call_{target, {}, {}} {
  for (const auto* buffers : {&call.operands, &call.results}) {
    for (const Buffer& own : *buffers) {
      call_.shapes.emplace_back(own.shape.begin(), own.shape.end());
      call_.bytes += product(own.shape) * dtype_bytes(own.dtype);
    }
  }
  take_scratch_peak();
  call_.before = lap();
}

void Stopwatch::run(Index workers, Index tasks, const std::function<void(Index, Index)>& body) {
  RecordedLoop& loop = call_.loops.emplace_back(RecordedLoop{workers, lap(), {}});
  loop.tasks.reserve(tasks);
  for (Index task = 0; task < tasks; ++task) {
    // Always one worker's scratch, since on a core of its own each finds that in its cache.
    body(task, 0);
    loop.tasks.push_back(lap());
  }
}

void Stopwatch::finish(const char* kernel) {
  call_.after = lap(), call_.kernel = kernel, call_.scratch_bytes = take_scratch_peak();
  const std::lock_guard lock(recording.mutex);
  recording.calls.push_back(std::move(call_));
}

}  // namespace gradops
