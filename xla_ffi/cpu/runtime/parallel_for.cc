#include "cpu/runtime/parallel_for.h"

#include <atomic>
#include <memory>
#include <vector>

#include "cpu/runtime/crew.h"
#include "cpu/runtime/recording.h"
#include "cpu/runtime/slices.h"

namespace gradops {
namespace {

// Its workers may start after parallel_for has returned. By then there is no task left to claim,
// and only a thread that holds a task touches the caller's `pool` and `body`.
class Loop final : public Job, public std::enable_shared_from_this<Loop> {
 public:
  Loop(const ThreadPool& pool, Index workers, Index tasks,
       const std::function<void(Index, Index)>& body, Order order)
      : pool_(&pool), body_(&body), order_(order), slices_{workers, tasks}, shares_(workers) {}

  // Each worker brings in two more, so that all have started after a few steps. The caller brings
  // in only one, since all else waits for it.
  void work() noexcept override { work(2); }

  void work(Index recruits) noexcept {
    const Index worker = take_share();
    Index finished = 0;
    for (Index i = 0; i < slices_.count; ++i) {
      const Index share = (worker + i) % slices_.count;
      for (Index task; (task = claim(share)) >= 0; ++finished) {
        // Where no core is free now, one may be after this task.
        while (recruits > 0 && recruit()) --recruits;
        (*body_)(task, worker);
      }
    }
    if (finished > 0 && done_.fetch_add(finished) + finished == slices_.tiles) done_.notify_one();
  }

  bool is_done() const noexcept override { return done_.load() == slices_.tiles; }

  void wait() noexcept {
    // The last tasks usually end sooner than a sleeping thread could wake.
    spin_until(Clock::now() + kLongestSpin, [&] { return is_done(); });
    for (Index seen; (seen = done_.load()) != slices_.tiles;) done_.wait(seen);
  }

 private:
  struct alignas(kCacheLine) Share {
    std::atomic<Index> claimed{0};
    std::atomic<bool> has_worker{false};
  };

  Index take_share() {
    static thread_local Index usual = 0;
    Index share = usual % slices_.count;
    while (shares_[share].has_worker.exchange(true)) share = (share + 1) % slices_.count;
    if (usual < slices_.count) usual = share;
    return share;
  }

  bool has_tasks(Index share) const {
    return shares_[share].claimed.load(std::memory_order_relaxed) < slices_.tiles_of(share).size();
  }

  // -1 if none is left.
  Index claim(Index share) {
    if (!has_tasks(share)) return -1;
    const Range own = slices_.tiles_of(share);
    const Index place = shares_[share].claimed.fetch_add(1, std::memory_order_relaxed);
    if (place >= own.size()) return -1;
    return order_ == Order::kForwards ? own.begin + place : own.end - 1 - place;
  }

  bool recruit() {
    if (workers_.load(std::memory_order_relaxed) >= slices_.count) return false;
    Index share = slices_.count - 1;
    while (share >= 0 && !has_tasks(share)) --share;
    if (share < 0) return false;
    const Index number = workers_.fetch_add(1);
    if (number < slices_.count && bring_in(*pool_, shared_from_this(), number)) return true;
    workers_.fetch_sub(1);
    return false;
  }

  const ThreadPool* const pool_;
  const std::function<void(Index, Index)>* const body_;
  const Order order_;
  const Slices slices_;
  std::vector<Share> shares_;
  alignas(kCacheLine) std::atomic<Index> workers_{1};
  alignas(kCacheLine) std::atomic<Index> done_{0};
};

}  // namespace

void parallel_for(const ThreadPool& pool, Index workers, Index tasks,
                  const std::function<void(Index, Index)>& body, Order order) {
  workers = min(workers, tasks);
  if (workers <= 1) {
    for (Index i = 0; i < tasks; ++i) body(order == Order::kForwards ? i : tasks - 1 - i, 0);
    return;
  }
  if (pool.stopwatch) return pool.stopwatch->run(workers, tasks, body);
  const auto loop = std::make_shared<Loop>(pool, workers, tasks, body, order);
  const OnDuty caller;
  loop->work(1);
  loop->wait();
}

}  // namespace gradops
