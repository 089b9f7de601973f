// Runs parallel_for and Scratch on a pool like XLA's, for ThreadSanitizer. A hang is a failure too.
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <iostream>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/runtime/parallel_for.h"
#include "cpu/runtime/scratch.h"

namespace gradops::testing {
namespace {

// Finishes what was scheduled before it is destroyed, however late that starts.
class Workers {
 public:
  explicit Workers(Index count) {
    for (Index i = 0; i < count; ++i) threads_.emplace_back([this] { serve(); });
  }
  ~Workers() {
    change([&] { closing_ = true; });
    for (std::thread& thread : threads_) thread.join();
  }
  void schedule(std::function<void()> task) {
    change([&] { queue_.push_back(std::move(task)); });
  }

 private:
  void change(const std::function<void()>& action) {
    const std::lock_guard lock(mutex_);
    action();
    changed_.notify_all();
  }

  void serve() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
      if (queue_.empty()) return;
      const std::function<void()> task = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

// Nothing here is atomic, so a task run twice, a shared worker number or an early return is a race.
bool each_task_runs_once(const ThreadPool& pool, Index tasks) {
  std::vector<Index> runs(tasks);
  const Scratch scratch(0, sizeof(Index), pool.threads);
  const auto count_of = [&](Index worker) -> Index& {
    return *Region{}.in<Index>(scratch.of_worker(worker));
  };
  for (Index worker = 0; worker < pool.threads; ++worker) count_of(worker) = 0;
  const auto body = [&](Index task, Index worker) {
    if (task % 7 == 3) std::this_thread::yield();
    // Long enough for the caller to stop spinning and sleep.
    if (tasks == 20 && worker > 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    ++runs[task];
    ++count_of(worker);
  };
  parallel_for(pool, pool.threads, tasks, body, tasks % 2 ? Order::kForwards : Order::kBackwards);
  Index total = 0;
  for (Index worker = 0; worker < pool.threads; ++worker) total += count_of(worker);
  return total == tasks && runs == std::vector<Index>(tasks, 1);
}

// Also shows that workers are brought in at all: the first tasks wait for one another.
bool takes_the_cores_and_no_more(Index cores) {
  Workers workers(8);
  const ThreadPool pool{8, [&](auto task) { workers.schedule(std::move(task)); }, cores};
  std::atomic<Index> running = 0, most = 0;
  parallel_for(pool, pool.threads, 200, [&](Index, Index) {
    const Index now = ++running;
    for (Index seen = most; seen < now && !most.compare_exchange_weak(seen, now);) {
    }
    do std::this_thread::sleep_for(std::chrono::microseconds(100));
    while (most < cores);
    --running;
  });
  return most == cores;
}

// However closely calls follow one another, the pool's only thread comes back for what is queued.
bool leaves_the_pool_its_thread() {
  std::atomic<bool> has_run = false;
  Workers workers(1);
  const ThreadPool pool{2, [&](auto task) { workers.schedule(std::move(task)); }};
  for (Index call = 0; !has_run; ++call) {
    parallel_for(pool, 2, 16, [](Index, Index) {});
    if (call == 100) workers.schedule([&] { has_run = true; });
  }
  return has_run;
}

}  // namespace
}  // namespace gradops::testing

int main(int argc, char** argv) {
  using namespace gradops;
  const Index rounds = argc > 1 ? std::stol(argv[1]) : 10;
  alarm(120 + 5 * rounds);
  std::atomic<Index> passed = 0, failed = 0;
  for (Index cores : {1, 3, 8}) ++(testing::takes_the_cores_and_no_more(cores) ? passed : failed);
  ++(testing::leaves_the_pool_its_thread() ? passed : failed);
  for (Index round = 0; round < rounds; ++round) {
    ThreadPool pool{1 + round % 5, {}, round % 2 ? 3 : 64};
    testing::Workers workers(pool.threads);
    pool.schedule = [&](std::function<void()> task) { workers.schedule(std::move(task)); };
    const auto handler = [&pool, &passed, &failed] {
      for (Index tasks = 0; tasks < 40; ++tasks) {
        ++(testing::each_task_runs_once(pool, tasks) ? passed : failed);
      }
    };
    // Handlers may fill every thread of the pool, while others call from outside it.
    for (Index i = 0; i < round % 3 * pool.threads; ++i) workers.schedule(handler);
    const std::jthread callers[] = {std::jthread(handler), std::jthread(handler)};
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed > 0 || passed == 0;
}
