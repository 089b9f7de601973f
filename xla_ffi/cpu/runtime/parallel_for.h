// Runs tasks on a borrowed thread pool without ever waiting for the pool itself.
#pragma once

#include <functional>

#include "common/arithmetic.h"

namespace gradops {

class Stopwatch;

struct ThreadPool {
  Index threads = 1;
  std::function<void(std::function<void()>)> schedule;
  // No more threads than this work at one time, on all calls together.
  Index cores = threads;
  // If there is one, it runs the tasks instead: see recording.h.
  Stopwatch* stopwatch = nullptr;
};

// The order in which a thread takes its share of the tasks.
enum class Order { kForwards, kBackwards };

// Calls body(task, worker) for every task, from at most `workers` threads, each with a worker
// number of its own. The body must not throw.
//
// Each worker has a share of neighbouring tasks, and then helps with the others'. A thread gets the
// share that it had in the last call, so it finds that part of the batch in its own cache.
//
// A handler often runs on one of the pool's threads, and so may all the others: what it schedules
// may never start while it waits. So the caller draws tasks too, and waits only for tasks that a
// running thread has already claimed.
void parallel_for(const ThreadPool& pool, Index workers, Index tasks,
                  const std::function<void(Index, Index)>& body, Order order = Order::kForwards);

}  // namespace gradops
