// Runs CUDA kernels on the host: a block at a time, a fiber for each thread that has to wait.
#pragma once

#include <functional>

#include "cuda/backend.h"

namespace gradops::emulator {

struct Settings {
  // A race shows in one order of the threads and blocks, and may hide in the other.
  bool reversed = false;
  // Lowering these sends small arrays down the paths that huge ones take.
  Index most_grid_blocks = 0x7fffffff, largest_narrow_index = 0x7fff0000, wanted_threads = 1 << 19;
  // A planted fault: threads run straight through this barrier of theirs, counted from zero.
  Index skipped_barrier = -1;
};

// Change them only while nothing runs.
Settings& settings();

// Poisons the call's results, and lets the kernels that `body` launches touch its buffers alone.
// What they do wrong throws std::runtime_error.
KernelName with_buffers(const Call& call, const std::function<KernelName()>& body);

// Runs a CUDA handler on host buffers.
KernelName run(const Handler<cuda::Stream>& handler, Call& call);

void run_grid(Index blocks, int threads, Index shared_bytes,
              const std::function<void(Index block, void* shared)>& thread_body);

// For the kernels' threads.
int thread_index();
void barrier();
std::uint64_t shuffle_xor(std::uint64_t value, int bits);
void check_access(const void* address, Index bytes, Index alignment, bool writes);

}  // namespace gradops::emulator
