// Holds generated loops to the interpreter's bits, on every instruction set that the host can run.
// Loops and data are random, and each array ends or starts at a page that may not be touched.
//
// usage: generated_loops COUNT           prints the loops' steps, for generate_loops.py
//        generated_loops COUNT LIBRARY   runs them with that library's functions, and without
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cfenv>
#include <iostream>
#include <utility>

#include "cpu/runtime/backend.h"
#include "harness.h"
#include "ops/loop/cpu/generated.h"

namespace gradops::testing {
namespace {

using enum Operation;

std::uint32_t draw_float(Random& random, bool is_wild) {
  if (is_wild && random.one_in(8)) return random.between(0, 0xffffffff);
  if (is_wild && random.one_in(8)) {
    // Zero, subnormals of three types, the edges of exp and of float16, infinity and NaN.
    const Index edge = random.among({0, 1, 0x7fffff, 0x10000, 0x33800000, 0x42b17218, 0x477ff000,
                                     0x7f7fffff, 0x7f800000, 0x7fc00000});
    return edge | random.between(0, 1) << 31;
  }
  const float number = random.between(-4000, 4000) / (random.one_in(4) ? 1e3f : 997.f);
  return std::bit_cast<std::uint32_t>(random.one_in(4) ? std::round(number) : number);
}

class GuardedArray {
 public:
  GuardedArray(Sizes sizes, DType dtype, bool at_end)
      : shape(sizes), dtype(dtype), size(product(to_shape(shape))) {
    const Index page = sysconf(_SC_PAGESIZE), bytes = size * dtype_bytes(dtype);
    mapped_ = round_up(bytes, page) + 2 * page;
    start_ = static_cast<std::byte*>(mmap(0, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
    require(mprotect(start_ + page, mapped_ - 2 * page, PROT_READ | PROT_WRITE) == 0, "no memory");
    data = at_end ? start_ + mapped_ - page - bytes : start_ + page;
  }
  GuardedArray(const GuardedArray&) = delete;
  ~GuardedArray() { munmap(start_, mapped_); }

  void fill(Random random, bool is_wild) {
    for (Index i = 0; i < size; ++i) {
      const std::uint32_t bits = draw_float(random, is_wild);
      const float number = std::bit_cast<float>(bits);
      const std::uint32_t own = dtype == DType::kBool       ? random.between(0, 1)
                                : dtype == DType::kBFloat16 ? bits >> 16
                                : dtype == DType::kFloat16  ? std::uint32_t(to_float16(number))
                                                            : bits;
      std::memcpy(data + i * dtype_bytes(dtype), &own, dtype_bytes(dtype));
    }
  }

  // With one form for every NaN, since no CPU or compiler promises which it gives.
  std::vector<std::byte> bytes() const {
    const Index each = dtype_bytes(dtype);
    std::vector<std::byte> own(data, data + size * each);
    for (Index i = 0; i < size && dtype != DType::kBool; ++i) {
      if (std::isnan(decode(own, dtype, i))) std::memset(&own[i * each], 0xff, each);
    }
    return own;
  }

  const Sizes shape;
  const DType dtype;
  const Index size;
  std::byte* data;

 private:
  std::byte* start_;
  Index mapped_;
};

class RandomLoop {
 public:
  explicit RandomLoop(Index seed) : seed_(seed), random_(seed) {
    do {
      sizes_ = {random_.among({1, 1, 2, 5}), random_.among({1, 2, 7, 70, 300}),
                random_.among({1, 3, 16, 24, 33, 49, 144, 257, 1025, 2100, 17000})};
    } while (product(to_shape(sizes_)) > 40'000);
    call.attributes["sizes"] = sizes_;
    add_operand(kAllAxesBits, float_type());
    add_operand(random_.between(0, 7), DType::kBool);
    for (Index i = random_.between(0, 5); i > 0; --i)
      add_operand(random_.between(0, 7), float_type());
    // Each seed starts with another operation, so that a few loops have them all.
    const Index first = add_instruction(seed % static_cast<Index>(kLastOperation) + 1);
    for (Index i = random_.between(0, 24); i > 0; --i) {
      add_instruction(random_.between(1, static_cast<Index>(kLastOperation)));
    }
    add_result(first, kAllAxesBits);
    for (Index i = random_.between(1, 4); i > 0; --i) {
      add_result(pick(random_.one_in(6)), random_.among({0, 1, 1, 2, 4, 5, 6, 6, 7, 7, 7}));
    }
  }

  // Its results, and the name of the kernel.
  std::pair<std::vector<std::vector<std::byte>>, std::string> run(const Isa& isa) {
    // Few sums of wild data are finite.
    for (Index i = 0; GuardedArray& array : arrays_)
      array.fill(Random(seed_ + i++), seed_ % 3 == 0);
    const KernelName kernel =
        find_handler<Host>("gradops_fused_loop_v1")->run(call, {isa, {1, {}}});
    std::vector<std::vector<std::byte>> results;
    for (const GuardedArray& array : arrays_) results.push_back(array.bytes());
    return {results, kernel};
  }

  FakeCall call;

 private:
  DType float_type() { return static_cast<DType>(random_.among({0, 0, 0, 2, 3})); }

  Buffer add_array(Index axes, DType dtype) {
    Sizes shape = sizes_;
    for (int axis = 0; axis < 3; ++axis) shape[axis] = axes & kPlanesBit >> axis ? shape[axis] : 1;
    const GuardedArray& array = arrays_.emplace_back(shape, dtype, random_.one_in(2));
    call.attributes["axes"].push_back(axes);
    return {array.data, to_shape(array.shape), dtype};
  }

  Index add(Operation operation, Sizes arguments, bool is_mask) {
    arguments.resize(3);
    Sizes& code = call.attributes["code"];
    code.insert(code.end(),
                {static_cast<Index>(operation), arguments[0], arguments[1], arguments[2]});
    is_mask_.push_back(is_mask);
    return std::ssize(is_mask_) - 1;
  }

  void add_operand(Index axes, DType dtype) {
    add(kOperand, {std::ssize(call.operands)}, dtype == DType::kBool);
    call.operands.push_back(add_array(axes, dtype));
  }

  Index pick(bool is_mask) {
    for (;;) {
      const Index last = std::ssize(is_mask_) - 1;
      const Index value = random_.between(random_.one_in(2) ? max(last - 2, 0) : 0, last);
      if (is_mask_[value] == is_mask) return value;
    }
  }

  Index add_instruction(Index number) {
    const auto operation = static_cast<Operation>(number);
    if (operation == kConstant) return add(kConstant, {draw_float(random_, true)}, false);
    // The bits of a NaN are not promised, so these must not read a float that was computed.
    if (operation > kSelect) {
      const Index point = add(kPlace, {}, false),
                  key = add(kConstant, {draw_float(random_, true)}, false);
      const Index bits =
          add(kThreefry, {point, key, add(kAddIntegers, {point, key}, false)}, false);
      return add(kUniform, {bits}, false);
    }
    const bool is_logic = operation == kNot || operation == kAnd || operation == kOr;
    Sizes arguments;
    for (int i = 0; i < arity(operation); ++i) {
      arguments.push_back(pick(is_logic || (operation == kSelect && i == 0)));
    }
    if ((operation == kMaximum || operation == kMinimum) && random_.one_in(2)) {
      const Index bound = random_.among({0, 0, 0x80000000, 1, 0x3f800000, 0x7fc00000});
      arguments[random_.between(0, 1)] = add(kConstant, {bound}, false);
    }
    return add(operation, arguments,
               is_logic || (kEqual <= operation && operation <= kLessOrEqual));
  }

  void add_result(Index value, Index axes) {
    const bool is_mask = is_mask_[value];
    Buffer result =
        add_array(is_mask ? Index{kAllAxesBits} : axes, is_mask ? DType::kBool : float_type());
    // The last whole result may overwrite the first operand.
    const bool is_alike = axes == kAllAxesBits && result.dtype == call.operands[0].dtype;
    if (is_alike && !std::exchange(overwrites_, true)) result.data = call.operands[0].data;
    if (random_.one_in(3)) call.attributes["maxima"].push_back(std::ssize(call.results));
    call.results.push_back(result);
    call.attributes["result_values"].push_back(value);
  }

  const Index seed_;
  Random random_;
  Sizes sizes_;
  std::deque<GuardedArray> arrays_;
  std::vector<bool> is_mask_;
  bool overwrites_ = seed_ % 2;
};

// As XLA does while a program runs.
void flush_subnormals(bool is_on) {
  std::fenv_t environment;
  std::fesetenv(FE_DFL_ENV);
  std::fegetenv(&environment);
#if defined(__x86_64__)
  environment.__mxcsr |= is_on * 0x8040;
#else
  environment.__fpcr |= is_on << 24;
#endif
  std::fesetenv(&environment);
}

bool agrees(RandomLoop& loop, const Isa& isa, const std::string& key, void* function) {
  for (const bool flushes : {false, true}) {
    flush_subnormals(flushes);
    keep_functions(0);
    const auto [wanted, interpreter] = loop.run(isa);
    add_function(key, reinterpret_cast<BodyFunction>(function));
    const auto [got, kernel] = loop.run(isa);
    if (got != wanted || interpreter != "interpreted_loop" || kernel != "loop") return false;
  }
  return true;
}

}  // namespace
}  // namespace gradops::testing

int main(int argc, char** argv) {
  using namespace gradops;
  void* const library = argc > 2 ? dlopen(argv[2], RTLD_NOW) : nullptr;
  Index failed = 0, passed = 0;
  for (Index seed = 0; seed < std::stol(argv[1]); ++seed) {
    testing::RandomLoop loop(seed);
    for (const Isa* isa : runnable_isas()) {
      if (std::string_view(isa->name).ends_with("bf16")) continue;
      const std::string name = std::string(isa->name) + "_" + std::to_string(seed);
      const auto [key, trace] = describe_loop(loop.call, isa->build);
      if (argc == 2) {
        std::cout << name;
        for (const auto& [step, arguments] : trace) {
          std::cout << ',' << step;
          for (const Index argument : arguments) std::cout << ' ' << argument;
        }
        std::cout << '\n';
      } else if (testing::agrees(loop, *isa, key, dlsym(library, name.c_str()))) {
        ++passed;
      } else {
        ++failed, std::cout << name << " differs" << std::endl;
      }
    }
  }
  if (argc > 2) std::cout << passed << " generated loops agree, " << failed << " differ\n";
  return argc > 2 && (failed > 0 || passed == 0);
}
