// Usage: probe THREADS. Prints this machine's peak float32 FLOP/s, then its copy speed in
// bytes/s, counting bytes read plus bytes written.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace {

// Enough independent sums to hide the latency of a multiply-add, few enough to stay in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif

constexpr int kSteps = 4'000'000;
constexpr int kRepeats = 15;
constexpr std::size_t kCopyBytes = std::size_t{256} << 20;  // Larger than the caches.

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

// The volatiles keep the compiler from folding or dropping the loop.
void MultiplyAdd() {
  volatile float opaque = 0.5f;
  const Vector half = Vector{} + opaque;
  Vector sums[kSums];
  for (Vector& sum : sums) sum = Vector{} + opaque;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 32
    for (Vector& sum : sums) sum = sum * half + half;
  }
  Vector total{};
  for (const Vector& sum : sums) total += sum;
  for (int lane = 0; lane < kLanes; ++lane) opaque = total[lane];
}

// The fastest of several runs of work(0), ..., work(threads - 1), each on its own thread.
template <typename Work>
double BestSeconds(int threads, const Work& work) {
  std::vector<double> seconds;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> workers;
    for (int thread = 0; thread < threads; ++thread) workers.emplace_back(work, thread);
    for (std::thread& worker : workers) worker.join();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seconds.push_back(elapsed.count());
  }
  return *std::min_element(seconds.begin(), seconds.end());
}

double PeakFlops(int threads) {
  const double flops = 2.0 * kLanes * kSums * kSteps * threads;
  return flops / BestSeconds(threads, [](int) { MultiplyAdd(); });
}

double CopySpeed(int threads) {
  const std::size_t share = kCopyBytes / threads;
  const std::vector<char> source(kCopyBytes, 1);
  std::vector<char> target(kCopyBytes);
  const auto copy = [&](int thread) {
    std::memcpy(&target[thread * share], &source[thread * share], share);
  };
  return 2.0 * share * threads / BestSeconds(threads, copy);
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
