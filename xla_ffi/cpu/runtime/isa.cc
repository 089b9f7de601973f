#include "cpu/runtime/isa.h"

#include <atomic>
#include <vector>

#include "common/lists.h"
#include "cpu/gemm/gemm.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace gradops {

// See cpu/gemm/bfloat16_dot.cc.
namespace dot {
extern const Gemm kBFloat16Dot;
}

namespace {

#if defined(__aarch64__) && defined(__linux__)
// Linux answers for the register that names the core. Some of the Mac's virtual machines, such as
// Docker's, leave its maker and its part blank.
bool is_apple_silicon() {
  if (!(getauxval(AT_HWCAP) & HWCAP_CPUID)) return false;
  unsigned long id;
  asm volatile("mrs %0, midr_el1" : "=r"(id));
  constexpr unsigned long kApple = 0x61;
  const unsigned long maker = id >> 24 & 0xff, part = id >> 4 & 0xfff;
  return maker == kApple || (maker == 0 && part == 0);
}
#endif

// Never destroyed, as calls may outlive static destructors.
std::vector<const Isa*>& detect() {
  auto& isas = *new std::vector<const Isa*>;
  const auto add = [&](const Isa& isa) { isas.push_back(new Isa(isa)); };
#if defined(__x86_64__)
  // These also check that the operating system saves the registers. F16C predates AVX2.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    add(isa_of(Build::avx512, "avx512"));
    if (__builtin_cpu_supports("avx512bf16")) {
      add(with_dot(Build::avx512, "avx512bf16", dot::kBFloat16Dot));
      // Intel's dot instruction is slower than the two multiply-adds that it replaces.
      if (__builtin_cpu_is("amd")) std::swap(isas[0], isas[1]);
    }
  }
  if (has_avx2) add(isa_of(Build::avx2, "avx2"));
#endif
#if defined(__aarch64__)
  add(isa_of(Build::baseline, "neon"));
#else
  add(isa_of(Build::baseline, "baseline"));
#endif
#if defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kHasBFloat16 = 1 << 14;  // HWCAP2_BF16, which older headers lack
  if (getauxval(AT_HWCAP2) & kHasBFloat16) {
    add(with_dot(Build::baseline, "neonbf16", dot::kBFloat16Dot));
    // Apple's cores have four units for multiply-adds, and one for this. macOS does not build it.
    if (!is_apple_silicon()) std::swap(isas[0], isas[1]);
  }
#endif
  return isas;
}

std::atomic<const Isa*>& selected() {
  static std::atomic<const Isa*> isa{runnable_isas()[0]};
  return isa;
}

}  // namespace

Isa isa_of(Build build, const char* name) {
  Isa isa{name, build, 0, {}};
  for (int i = 0; i < kElementCount; ++i) isa.gemm[i] = &kernels_of<Gemm>(build, Element(i));
  isa.vector_bytes = isa.gemm[0]->lanes * element_bytes(isa.gemm[0]->accumulator);
  return isa;
}

Isa with_dot(Build build, const char* name, const Gemm& bfloat16) {
  Isa isa = isa_of(build, name);
  isa.gemm[static_cast<int>(Element::kBFloat16)] = &bfloat16;
  return isa;
}

List<const Isa*> runnable_isas() {
  static const std::vector<const Isa*>& isas = detect();
  return list_of(isas);
}

const Isa& current_isa() { return *selected().load(); }

void select_isa(const Isa& isa) { selected().store(&isa); }

}  // namespace gradops
