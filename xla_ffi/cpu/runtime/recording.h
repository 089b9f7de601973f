// Times calls, for `make bench-cores`, which plays them out on more cores than the machine has.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "common/call.h"

namespace gradops {

// All times are in nanoseconds.
struct RecordedLoop {
  Index workers;
  double before;  // in the call, on one thread, since its last loop
  std::vector<double> tasks;
};

struct RecordedCall {
  std::string target, kernel;
  std::vector<std::vector<Index>> shapes;  // of its operands and results
  Index bytes = 0, scratch_bytes = 0;
  double before = 0;  // outside our handlers, since the last call
  std::vector<RecordedLoop> loops = {};
  double after = 0;  // its last loop
};

// For the thread that wakes another, and until that one starts.
struct Wakes {
  std::vector<double> costs, delays;
};

// Until it is stopped, calls are planned for this many threads, and run on one. With 0 they run as
// always, and their wakes are timed instead.
void start_recording(Index threads);
std::pair<std::vector<RecordedCall>, Wakes> stop_recording();
Index recorded_threads();

void record_wake(std::vector<double> Wakes::* list, std::chrono::nanoseconds time) noexcept;

// Times one call.
class Stopwatch {
 public:
  Stopwatch(const char* target, const Call& call);
  void run(Index workers, Index tasks, const std::function<void(Index, Index)>& body);
  void finish(const char* kernel);

 private:
  RecordedCall call_;
};

}  // namespace gradops
