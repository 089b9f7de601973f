#include "emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>

namespace gradops::emulator {
namespace {

constexpr int kWarp = 32, kMostThreads = 1024, kPoison = 0xff;  // NaN in every float type
constexpr Index kMostSharedBytes = 48 << 10, kStackBytes = 64 << 10;

void expect(bool holds, const char* fault) {
  if (!holds) throw std::runtime_error(std::string("emulator: ") + fault);
}

struct Extent {
  std::uintptr_t begin, end;
  bool writable;
};

// XLA may run several handlers at once, each on a thread of its own.
thread_local std::vector<Extent> extents;

Index bytes_of(const Buffer& buffer) { return product(buffer.shape) * dtype_bytes(buffer.dtype); }

class Block {
 public:
  Block(int threads, std::function<void()> body) : threads_(threads), body_(body) {}

  void run() {
    std::fill(threads_.begin(), threads_.end(), Thread{});
    started_ = 0;
    // A fiber takes thread after thread until one of them has to wait.
    for (size_t fiber = 0; started_ < std::ssize(threads_); ++fiber) resume(start_fiber(fiber));
    while (release_warps() || release_barrier()) {
      for (int turn = 0; turn < std::ssize(threads_); ++turn) {
        if (threads_[in_order(turn)].state != State::kReady) continue;
        current_ = in_order(turn);
        resume(*threads_[current_].fiber);
      }
    }
  }

  int current() const { return current_; }

  void barrier() {
    if (threads_[current_].barriers++ != settings().skipped_barrier) wait(State::kAtBarrier);
  }

  std::uint64_t shuffle_xor(std::uint64_t value, int bits) {
    Thread& thread = threads_[current_];
    thread.offered = value;
    thread.partner = current_ ^ bits;
    expect(thread.partner / kWarp == current_ / kWarp, "a shuffle reaches outside its warp");
    wait(State::kAtShuffle);
    return thread.received;
  }

  static thread_local Block* running;

 private:
  enum class State { kReady, kAtBarrier, kAtShuffle, kDone };
  struct Fiber {
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[kStackBytes]};
  };
  struct Thread {
    State state = State::kReady;
    Fiber* fiber = nullptr;
    Index barriers = 0;
    std::uint64_t offered = 0, received = 0;
    int partner = 0;
  };

  int in_order(int turn) const { return settings().reversed ? threads_.size() - 1 - turn : turn; }

  Fiber& start_fiber(size_t index) {
    thread_local std::vector<std::unique_ptr<Fiber>> fibers;
    if (index == fibers.size()) fibers.push_back(std::make_unique<Fiber>());
    Fiber& fiber = *fibers[index];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, [] { running->run_threads(); }, 0);
    return fiber;
  }

  void run_threads() noexcept {
    try {
      while (started_ < std::ssize(threads_)) {
        Thread& thread = threads_[current_ = in_order(started_++)];
        thread.fiber = fiber_;
        body_();
        thread.state = State::kDone;
      }
    } catch (...) {
      fault_ = std::current_exception();
    }
  }

  void resume(Fiber& fiber) {
    running = this;
    fiber_ = &fiber;
    swapcontext(&scheduler_, &fiber.context);
    if (fault_) std::rethrow_exception(fault_);
  }

  void wait(State state) {
    threads_[current_].state = state;
    swapcontext(&fiber_->context, &scheduler_);
  }

  // Readies a range of threads that wait in this state, which must be all of them or none.
  template <class Iterator>
  static bool release(Iterator begin, Iterator end, State state, const char* fault) {
    const auto waiting =
        std::count_if(begin, end, [&](auto& thread) { return thread.state == state; });
    if (waiting == 0) return false;
    expect(waiting == end - begin, fault);
    std::for_each(begin, end, [](Thread& thread) { thread.state = State::kReady; });
    return true;
  }

  bool release_warps() {
    bool any = false;
    for (auto warp = threads_.begin(); warp != threads_.end(); warp += kWarp) {
      if (!release(warp, warp + kWarp, State::kAtShuffle, "part of a warp misses a shuffle"))
        continue;
      for (int lane = 0; lane < kWarp; ++lane)
        warp[lane].received = threads_[warp[lane].partner].offered;
      any = true;
    }
    return any;
  }

  bool release_barrier() {
    return release(threads_.begin(), threads_.end(), State::kAtBarrier,
                   "part of a block misses a barrier");
  }

  std::vector<Thread> threads_;
  const std::function<void()> body_;
  ucontext_t scheduler_;
  Fiber* fiber_ = nullptr;
  int started_ = 0, current_ = 0;
  std::exception_ptr fault_;
};

thread_local Block* Block::running = nullptr;

}  // namespace

Settings& settings() {
  static Settings current;
  return current;
}

KernelName with_buffers(const Call& call, const std::function<KernelName()>& body) {
  extents.clear();
  for (const auto* buffers : {&call.operands, &call.results}) {
    const bool writable = buffers == &call.results;
    for (const Buffer& buffer : *buffers) {
      const auto begin = reinterpret_cast<std::uintptr_t>(buffer.data);
      extents.push_back({begin, begin + bytes_of(buffer), writable});
      if (writable && bytes_of(buffer) > 0) std::memset(buffer.data, kPoison, bytes_of(buffer));
    }
  }
  return body();
}

KernelName run(const Handler<cuda::Stream>& handler, Call& call) {
  return with_buffers(call, [&] { return handler.run(call, {}); });
}

void run_grid(Index blocks, int threads, Index shared_bytes,
              const std::function<void(Index, void*)>& thread_body) {
  expect(0 < blocks && blocks <= settings().most_grid_blocks, "the grid's size is out of range");
  expect(0 < threads && threads <= kMostThreads && threads % kWarp == 0,
         "a block must be whole warps, of at most 1024 threads");
  expect(shared_bytes <= kMostSharedBytes, "a block has more than 48 KB of static shared memory");
  // A second, untouched part shows writes past the first.
  const std::vector<unsigned char> poison(2 * shared_bytes, kPoison);
  std::vector<unsigned char> shared;
  Index index = 0;
  Block block(threads, [&] { thread_body(index, shared.data()); });
  for (Index turn = 0; turn < blocks; ++turn) {
    index = settings().reversed ? blocks - 1 - turn : turn;
    shared = poison;
    block.run();
    expect(std::equal(shared.begin() + shared_bytes, shared.end(), poison.begin()),
           "a write past the end of shared memory");
  }
}

int thread_index() { return Block::running->current(); }
void barrier() { Block::running->barrier(); }
std::uint64_t shuffle_xor(std::uint64_t value, int bits) {
  return Block::running->shuffle_xor(value, bits);
}

void check_access(const void* address, Index bytes, Index alignment, bool writes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(address);
  expect((begin & (alignment - 1)) == 0, "a misaligned access");
  for (const Extent& extent : extents) {
    if (extent.begin <= begin && begin + bytes <= extent.end && (extent.writable || !writes))
      return;
  }
  expect(false, writes ? "an out-of-bounds write" : "an out-of-bounds read");
}

}  // namespace gradops::emulator
