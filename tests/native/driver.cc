// Runs random calls through the CPU kernels of every instruction set that the host can run, and
// through the emulated CUDA kernels.
//
// usage: driver [SEEDS [FIRST_SEED [BACKEND]]], where a backend is an instruction set or "cuda"
#include <iostream>
#include <thread>

#include "cpu/run.h"
#include "cuda/device.h"
#include "emulator/emulator.h"
#include "harness.h"

namespace gradops::testing {
namespace {

struct Backend {
  std::string name;
  std::function<void(const Target&, Call&, Index seed)> run;
};

void run_on_threads(const Isa& isa, const Target& target, Call& call, Index seed) {
  std::vector<std::jthread> workers;
  const ThreadPool pool{1 + seed % 5,
                        [&](std::function<void()> task) { workers.emplace_back(task); }};
  run_on_cpu(target.parse(call), {isa, call.element(), pool.threads}, pool);
}

void run_emulated(const Target& target, Call& call, Index seed) {
  emulator::Settings& settings = emulator::settings() = {.reversed = seed % 3 == 1};
  if (seed % 5 == 0) settings.most_grid_blocks = 3, settings.largest_narrow_index = 0;
  // Any workspace must do, so it is sometimes less than was asked for.
  const Index bytes =
      cuda::plan(target.parse(call), call.element()).workspace_bytes / (seed % 7 ? 1 : 3);
  std::vector<std::byte> workspace(bytes);
  if (cuda::takes_workspace(target.name))
    call.results.push_back({workspace.data(), {&bytes, 1}, DType::kUInt8});
  emulator::handle(target, call);
}

std::vector<Backend> backends(const std::string& only) {
  std::vector<Backend> all{{"cuda", run_emulated}};
  for (const Isa* isa : runnable_isas())
    all.push_back({isa->name, std::bind_front(run_on_threads, std::cref(*isa))});
  std::erase_if(all, [&](const Backend& backend) { return !only.empty() && backend.name != only; });
  return all;
}

const Target& find_target(const std::string& name) {
  for (const Target& target : kTargets) {
    if (target.name == "gradops_" + name + "_v1") return target;
  }
  throw std::out_of_range(name);
}

bool holds(const Check& check, DType floats, const Backend& backend, Index seed) {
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
  try {
    backend.run(find_target(check.target), call, seed);
  } catch (const std::runtime_error& fault) {
    std::cout << fault.what() << '\n';
    return false;
  }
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
      for (const testing::Backend& backend : testing::backends(argc > 3 ? argv[3] : "")) {
        if (testing::holds(check, floats, backend, seed)) {
          ++passed;
          continue;
        }
        ++failed;
        std::cout << "seed " << seed << ": " << check.target << ' ' << floats << ' '
                  << backend.name;
        testing::describe(check);
      }
    }
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed > 0 || passed == 0;
}
