// Runs random calls through the CPU kernels of every instruction set that the host can run, and
// through the emulated CUDA kernels. Each call runs as it is, with mistakes, and as a vast plan.
//
// usage: driver [SEEDS [FIRST_SEED [BACKEND]]], where a backend is an instruction set or "cuda"
#include <algorithm>
#include <iostream>
#include <thread>

#include "common/targets.h"
#include "cpu/conv.h"
#include "cpu/run.h"
#include "harness.h"

#ifdef GRADOPS_DRIVER_CUDA
#include "cuda/device.h"
#include "emulator/emulator.h"
#endif

#ifdef GRADOPS_DRIVER_WIDE
namespace gradops::wide {
extern const Isa kIsa;
}
#endif

namespace gradops::testing {
namespace {

constexpr double kWinogradError = 2e-5;
constexpr Index kMutationsPerCheck = 4;

struct Backend {
  std::string name;
  std::function<const char*(const Target&, Call&, Index seed)> run;
  std::function<Index(const Operation&, Element)> planned_bytes;
  bool is_cpu;
};

Backend on_cpu(const Isa& isa) {
  const auto run = [&isa](const Target& target, Call& call, Index seed) {
    std::vector<std::jthread> workers;
    const ThreadPool pool{seed % 7 ? 1 + seed % 5 : 64,
                          [&](std::function<void()> task) { workers.emplace_back(task); }};
    const Element element = call.element();
    // These calls are small, so only this way are they cut up as finely as large ones.
    const Index work_per_thread = seed % 7 < 3 ? 1 : kWorkPerThread;
    return run_on_cpu(target.parse(call), {isa, element, pool.threads, work_per_thread}, pool);
  };
  const auto planned_bytes = [&isa](const Operation& operation, Element element) -> Index {
    const Machine machine{isa, element, 64};
    if (const auto* call = std::get_if<ConvCall>(&operation)) {
      return describe_conv(call->geometry, call->pass, machine).scratch_bytes;
    }
    const auto* call = std::get_if<WeightGradCall>(&operation);
    return call ? describe_conv(call->geometry, ConvPass::kWeightGrad, machine).scratch_bytes : 0;
  };
  return {isa.name, run, planned_bytes, true};
}

#ifdef GRADOPS_DRIVER_CUDA
Backend emulated() {
  const auto planned_bytes = [](const Operation& operation, Element element) {
    return cuda::plan(operation, element).workspace_bytes;
  };
  const auto run = [planned_bytes](const Target& target, Call& call, Index seed) {
    emulator::Settings& settings = emulator::settings() = {.reversed = seed % 3 == 1};
    if (seed % 5 == 0) settings.most_grid_blocks = 3, settings.largest_narrow_index = 0;
    // Any workspace must do, so it is sometimes less than was asked for.
    const Element element = call.element();
    const Index bytes = planned_bytes(target.parse(call), element) / (seed % 7 ? 1 : 3);
    std::vector<std::byte> workspace(bytes);
    if (cuda::takes_workspace(target.name))
      call.results.push_back({workspace.data(), {&bytes, 1}, DType::kUInt8});
    return emulator::handle(target, call);
  };
  return {"cuda", run, planned_bytes, false};
}
#endif

std::vector<Backend> backends(const std::string& only) {
  std::vector<Backend> all;
  for (const Isa* isa : runnable_isas()) all.push_back(on_cpu(*isa));
#ifdef GRADOPS_DRIVER_WIDE
  all.push_back(on_cpu(wide::kIsa));
#endif
#ifdef GRADOPS_DRIVER_CUDA
  all.push_back(emulated());
#endif
  std::erase_if(all, [&](const Backend& backend) { return !only.empty() && backend.name != only; });
  return all;
}

const Target& find_target(const std::string& name) {
  for (const Target& target : kTargets) {
    if (target.name == "gradops_" + name + "_v1") return target;
  }
  throw std::out_of_range(name);
}

// A check's arrays in memory. Its results start with every bit wrong.
class Trial {
 public:
  Trial(const Check& check, DType floats) : check_(check), target_(find_target(check.target)) {
    call_.attributes = check.attributes;
    const auto add = [&](const Array& array, std::vector<Buffer>& buffers, Storage& storage) {
      const DType dtype = array.dtype == DType::kOther ? floats : array.dtype;
      storage.push_back(encode(array, dtype));
      buffers.push_back({storage.back().data(), to_shape(array.shape), dtype});
    };
    for (const Array& array : check.operands) add(array, call_.operands, operands_);
    for (const Array& array : check.results) add(array, call_.results, results_);
    wanted_ = results_;
  }

  // The name of the kernel, or "refused".
  std::string run(const Backend& backend, Index seed) {
    for (size_t i = 0; i < results_.size(); ++i) {
      std::transform(wanted_[i].begin(), wanted_[i].end(), results_[i].begin(), std::bit_not());
    }
    FakeCall call = call_;
    try {
      return backend.run(target_, call, seed);
    } catch (const std::invalid_argument&) {
      return "refused";
    }
  }

  bool is_right(const std::string& kernel) const {
    return kernel == "winograd" ? is_near() : kernel != "refused" && results_ == wanted_;
  }

  // "planned" or "refused". UBSan reports any overflow on the way.
  std::string plan(const Backend& backend) const {
    try {
      const Index bytes = backend.planned_bytes(target_.parse(call_), call_.element());
      if (bytes < 0) throw std::runtime_error("a plan of negative size");
      return "planned";
    } catch (const std::invalid_argument&) {
      return "refused";
    }
  }

  // Whether a backend without native layouts must refuse it.
  bool needs_layouts() const {
    return (check_.target.starts_with("conv_") || check_.target == "bias_grad") &&
           (call_.optional_flag("channels_first") || call_.optional_flag("filters_first"));
  }

 private:
  using Storage = std::vector<std::vector<std::byte>>;

  bool is_near() const {
    const DType dtype = call_.results[0].dtype;
    if (dtype == DType::kFloat64 || !call_.optional_flag("winograd")) return false;
    const double rounding = dtype == DType::kFloat32   ? 0
                            : dtype == DType::kFloat16 ? 0x1p-11
                                                       : 0x1p-8;
    const std::vector<double>& values = check_.results[0].values;
    double largest = 0;
    for (double value : values) largest = std::max(largest, std::abs(value));
    for (Index i = 0; i < std::ssize(values); ++i) {
      const double error = std::abs(decode(results_[0], dtype, i) - values[i]);
      if (!(error <= kWinogradError * largest + rounding * std::abs(values[i]))) return false;
    }
    return true;
  }

  const Check& check_;
  const Target& target_;
  FakeCall call_;
  Storage operands_, results_, wanted_;
};

class Report {
 public:
  // `attempt` returns what became of the call, or throws if that is a failure.
  void record(const Check& check, Index seed, const Backend& backend,
              const std::function<std::string()>& attempt) {
    try {
      ++outcomes_[backend.name][attempt()];
      ++passed_;
    } catch (const std::exception& fault) {
      ++failed_;
      std::cout << "seed " << seed << ", " << backend.name << ", " << check.target << ": "
                << fault.what() << ';';
      for (const Array& array : check.operands) std::cout << ' ' << to_shape(array.shape);
      for (const auto& [name, value] : check.attributes)
        std::cout << ' ' << name << to_shape(value);
      std::cout << std::endl;
    }
  }

  int finish() const {
    for (const auto& [backend, counts] : outcomes_) {
      std::cout << backend << ':';
      for (const auto& [outcome, count] : counts) std::cout << ' ' << outcome << '=' << count;
      std::cout << '\n';
    }
    std::cout << passed_ << " passed, " << failed_ << " failed\n";
    return failed_ > 0 || passed_ == 0;
  }

 private:
  std::map<std::string, std::map<std::string, Index>> outcomes_;
  Index passed_ = 0, failed_ = 0;
};

void run_seed(Index seed, const std::vector<Backend>& backends, Report& report) {
  const auto floats = static_cast<DType>(seed / 2 % kElementCount);
  Random random(~seed);
  for (const Check& check : random_checks(seed)) {
    const Check vast = enlarged(check, random);
    Trial trial(check, floats), vast_trial(vast, floats);
    for (const Backend& backend : backends) {
      if (check.for_cpu_only && !backend.is_cpu) continue;
      report.record(check, seed, backend, [&] {
        const std::string kernel = trial.run(backend, seed);
        const bool must_refuse = trial.needs_layouts() && !backend.is_cpu;
        if (must_refuse ? kernel == "refused" : trial.is_right(kernel)) return kernel;
        throw std::runtime_error("a wrong result: " + kernel);
      });
      report.record(vast, seed, backend, [&] { return "vast_" + vast_trial.plan(backend); });
    }
    for (Index i = 0; i < kMutationsPerCheck && !check.for_cpu_only; ++i) {
      const Check mistaken = mutated(check, random);
      const Backend& backend = backends[random.between(0, std::ssize(backends) - 1)];
      report.record(mistaken, seed, backend, [&] {
        const bool refused = Trial(mistaken, floats).run(backend, seed) == "refused";
        return refused ? "mutated_refused" : "mutated_ran";
      });
    }
  }
}

}  // namespace
}  // namespace gradops::testing

int main(int argc, char** argv) {
  using namespace gradops;
  const Index count = argc > 1 ? std::stol(argv[1]) : 100,
              first = argc > 2 ? std::stol(argv[2]) : 0;
  const auto backends = testing::backends(argc > 3 ? argv[3] : "");
  testing::Report report;
  for (Index seed = first; seed < first + count && !backends.empty(); ++seed) {
    // A sanitizer ends the process, so this is the only sign of where.
    std::cerr << "seed " << seed << '\r';
    testing::run_seed(seed, backends, report);
  }
  return report.finish();
}
