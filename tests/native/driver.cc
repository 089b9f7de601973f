// Runs random calls through the CPU handlers of every instruction set that the host can run.
//
// usage: driver [SEEDS [FIRST_SEED]]
#include <iostream>
#include <thread>

#include "cpu/handlers.h"
#include "harness.h"

namespace gradops::testing {
namespace {

Handler* find_handler(const std::string& name) {
  for (const Target& target : kTargets) {
    if (target.name == "gradops_" + name + "_v1") return target.handler;
  }
  throw std::out_of_range(name);
}

bool holds(const Check& check, DType floats, const Isa& isa, Index threads) {
  FakeCall call;
  call.attributes = check.attributes;
  std::vector<std::vector<std::byte>> storage, wanted;
  const auto add = [&](const Array& array, std::vector<Buffer>& buffers) -> auto& {
    const DType dtype = array.dtype == DType::kOther ? floats : array.dtype;
    storage.push_back(encode(array, dtype));
    buffers.push_back({storage.back().data(), to_shape(array.shape), dtype});
    return storage.back();
  };
  for (const Array& array : check.operands) add(array, call.operands);
  for (const Array& array : check.results) {
    auto& bytes = add(array, call.results);
    wanted.push_back(bytes);
    for (std::byte& byte : bytes) byte = ~byte;
  }
  std::vector<std::thread> workers;
  const ThreadPool pool{threads, [&](std::function<void()> task) { workers.emplace_back(task); }};
  find_handler(check.target)(call, {isa, call.element(), threads}, pool);
  for (std::thread& worker : workers) worker.join();
  return std::equal(wanted.begin(), wanted.end(), storage.begin() + check.operands.size());
}

void describe(const Check& check) {
  for (const Array& array : check.operands) std::cout << ' ' << to_shape(array.shape);
  for (const auto& [name, value] : check.attributes) std::cout << ' ' << name << to_shape(value);
  std::cout << std::endl;
}

}  // namespace
}  // namespace gradops::testing

int main(int argc, char** argv) {
  using namespace gradops;
  const Index count = argc > 1 ? std::stol(argv[1]) : 100,
              first = argc > 2 ? std::stol(argv[2]) : 0;
  Index passed = 0, failed = 0;
  for (Index seed = first; seed < first + count; ++seed) {
    const auto floats = static_cast<DType>(seed / 2 % kElementCount);
    for (const testing::Check& check : testing::random_checks(seed)) {
      for (const Isa* isa : runnable_isas()) {
        if (testing::holds(check, floats, *isa, 1 + seed % 5)) {
          ++passed;
          continue;
        }
        ++failed;
        std::cout << "seed " << seed << ": " << check.target << ' ' << floats << ' ' << isa->name;
        testing::describe(check);
      }
    }
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed > 0;
}
