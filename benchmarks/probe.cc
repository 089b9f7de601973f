// Usage: probe THREADS. Prints this machine's peak float32 FLOP/s, then its copy speed in
// bytes/s, counting bytes read plus bytes written.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace {

// Rounds of a few milliseconds, so that some escape whatever else the machine does.
constexpr long kSteps = 500'000;
constexpr int kRounds = 150, kCopyRounds = 15;
constexpr std::size_t kCopyBytes = std::size_t{256} << 20;  // Larger than the caches.

// Runs kSteps steps, and returns its FLOPs. Those in assembly cannot be split, narrowed or given
// extra moves by a compiler's tuning for some other CPU.
using Loop = double (*)();

double PortableLoop() {
  using Vector = float __attribute__((vector_size(16)));
  constexpr int kSums = 12;
  volatile float opaque = 0.5f;  // Keeps the compiler from folding or dropping the loop.
  const Vector half = Vector{} + opaque;
  Vector sums[kSums];
  for (Vector& sum : sums) sum = Vector{} + opaque;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * half + half;
  }
  for (const Vector& sum : sums) opaque = sum[0] + sum[1] + sum[2] + sum[3];
  return 2.0 * 4 * kSums * kSteps;
}

// clang-format off
#if defined(__x86_64__)

// 14 sums. Two units with a latency of up to 6 cycles need 12.
#define LOOP(lanes, instructions)                                                             \
  [] {                                                                                        \
    long steps = kSteps;                                                                      \
    asm volatile("vzeroall\n1:\n.irp i,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" instructions        \
                 "\n.endr\ndec %0\njnz 1b\nvzeroupper"                                        \
                 : "+r"(steps) :                                                              \
                 : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",      \
                   "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");     \
    return 2.0 * (lanes) * 14 * kSteps;                                                       \
  }

std::vector<Loop> Loops() {
  std::vector<Loop> loops = {PortableLoop};
  if (__builtin_cpu_supports("fma")) {
    loops.push_back(LOOP(8, "vfmadd231ps %%ymm14, %%ymm15, %%ymm\\i"));
  } else if (__builtin_cpu_supports("avx")) {
    loops.push_back(LOOP(8, "vmulps %%ymm14, %%ymm\\i, %%ymm\\i\n"
                            "vaddps %%ymm15, %%ymm\\i, %%ymm\\i"));
  }
  if (__builtin_cpu_supports("avx512f")) {
    loops.push_back(LOOP(16, "vfmadd231ps %%zmm14, %%zmm15, %%zmm\\i"));
  }
  return loops;
}

#elif defined(__aarch64__)

// 30 sums. Six units with a latency of 4 cycles need 24. `start` puts the lanes in %1.
#define SUMS "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29"
#define LOOP(start, instruction)                                                              \
  [] {                                                                                        \
    long steps = kSteps, lanes;                                                               \
    asm volatile(start "\n.irp i," SUMS ",30,31\nmovi v\\i\\().4s, #0\n.endr\n"               \
                 "1:\n.irp i," SUMS "\n" instruction "\n.endr\nsubs %0, %0, #1\nb.ne 1b"      \
                 : "+r"(steps), "=&r"(lanes) :                                                \
                 : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10",   \
                   "v11", "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20",      \
                   "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30",      \
                   "v31");                                                                    \
    return 2.0 * lanes * 30 * kSteps;                                                         \
  }

std::vector<Loop> Loops() {
  std::vector<Loop> loops = {PortableLoop, LOOP("mov %1, #4", "fmla v\\i\\().4s, v30.4s, v31.4s")};
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_SVE) {
    loops.push_back(LOOP(".arch_extension sve\nptrue p0.s\ncntw %1",
                         "fmla z\\i\\().s, p0/m, z30.s, z31.s"));
  }
#endif
  return loops;
}

#else

std::vector<Loop> Loops() { return {PortableLoop}; }

#endif
// clang-format on

// The fastest round of work(0), ..., work(threads - 1), each on its own thread. The threads last
// through all rounds, since a new one may take milliseconds to get a core of its own.
template <typename Work>
double BestSeconds(int threads, int rounds, const Work& work) {
  using Clock = std::chrono::steady_clock;
  std::atomic<int> arrivals = 0;
  std::vector<Clock::time_point> starts(rounds * threads), ends(starts);
  const auto run = [&](int thread) {
    for (int round = 0; round < rounds; ++round) {
      for (++arrivals; arrivals < (round + 1) * threads;) std::this_thread::yield();
      starts[round * threads + thread] = Clock::now();
      work(thread);
      ends[round * threads + thread] = Clock::now();
    }
  };
  std::vector<std::thread> workers;
  for (int thread = 0; thread < threads; ++thread) workers.emplace_back(run, thread);
  for (std::thread& worker : workers) worker.join();
  Clock::duration best = Clock::duration::max();
  for (int first = 0; first < rounds * threads; first += threads) {
    const auto start = starts.begin() + first, end = ends.begin() + first;
    best = std::min(
        best, *std::max_element(end, end + threads) - *std::min_element(start, start + threads));
  }
  return std::chrono::duration<double>(best).count();
}

// Of the best width: the widest may run at a lower clock, or on fewer units.
double PeakFlops(int threads) {
  double peak = 0;
  for (const Loop loop : Loops()) {
    const double seconds = BestSeconds(threads, kRounds, [loop](int) { loop(); });
    peak = std::max(peak, loop() * threads / seconds);
  }
  return peak;
}

double CopySpeed(int threads) {
  const std::size_t share = kCopyBytes / threads;
  const std::vector<char> source(kCopyBytes, 1);
  std::vector<char> target(kCopyBytes);
  const auto copy = [&](int thread) {
    std::memcpy(&target[thread * share], &source[thread * share], share);
  };
  return 2.0 * share * threads / BestSeconds(threads, kCopyRounds, copy);
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fputs("usage: probe THREADS\n", stderr);
    return 2;
  }
  std::printf("%g %g\n", PeakFlops(threads), CopySpeed(threads));
}
