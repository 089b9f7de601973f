#include "cpu/dispatch.h"

#include <atomic>
#include <vector>

#include "cpu/tile_size.h"

namespace gradops {

#if defined(__x86_64__)
namespace avx512 {
extern const Isa kIsa;
}
namespace avx2 {
extern const Isa kIsa;
}
#endif
// What the compiler targets by default: SSE2 on x86-64, NEON on Arm.
namespace baseline {
extern const Isa kIsa;
}

namespace {

std::vector<const Isa*> detect() {
  std::vector<const Isa*> isas;
#if defined(__x86_64__)
  // These also check that the operating system saves the registers. F16C predates AVX2.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back(&avx512::kIsa);
  }
  if (has_avx2) isas.push_back(&avx2::kIsa);
#endif
  isas.push_back(&baseline::kIsa);
  return isas;
}

std::atomic<const Isa*>& selected() {
  static std::atomic<const Isa*> isa{runnable_isas()[0]};
  return isa;
}

}  // namespace

List<const Isa*> runnable_isas() {
  static const std::vector<const Isa*> isas = detect();
  return list_of(isas);
}

const Isa& current_isa() { return *selected().load(); }

void select_isa(const Isa& isa) { selected().store(&isa); }

}  // namespace gradops
