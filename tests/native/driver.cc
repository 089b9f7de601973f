// Runs random calls through the CPU kernels of every instruction set that the host can run, and
// through the emulated CUDA kernels. Each call runs as it is, with mistakes, and as a vast plan.
//
// usage: driver [SEEDS [FIRST_SEED [BACKEND]]], where a backend is an instruction set or "cuda"
#include <algorithm>
#include <iostream>
#include <mutex>
#include <thread>

#include "cpu/gemm/gemm.h"
#include "cpu/runtime/backend.h"
#include "harness.h"
#include "ops/conv/cpu/kernel_table.h"

#ifdef GRADOPS_DRIVER_CUDA
#include "emulator/emulator.h"
#endif

// The bfloat16 microkernel, built without a dot instruction.
namespace gradops::paired {
extern const Gemm kBFloat16Dot;
}
namespace gradops::wide {
extern const Gemm kBFloat16Dot;
}

namespace gradops::testing {
namespace {

constexpr double kWinogradError = 2e-5;
constexpr Index kMutationsPerCheck = 4;

// Its functions take a target's name. A backend that lacks a target is not given its checks.
struct Backend {
  std::string name;
  std::function<bool(const std::string&)> has;
  std::function<KernelName(const std::string&, Call&, Index seed)> run;
  std::function<Plan(const std::string&, const Call&)> plan;
  bool is_cpu;
};

template <class Context>
bool has_target(const std::string& target) {
  return find_handler<Context>(target) != nullptr;
}

Backend on_cpu(Isa isa) {
  const auto run = [isa](const std::string& target, Call& call, Index seed) {
    std::mutex mutex;
    std::vector<std::jthread> workers;
    const auto schedule = [&](std::function<void()> task) {
      const std::lock_guard lock(mutex);
      workers.emplace_back(task);
    };
    // Plans for 64 threads, of which a few run.
    const ThreadPool pool{seed % 7 ? 1 + seed % 5 : 64, schedule, 8};
    // These calls are small, so only this way are they cut up as finely as large ones.
    const Index work_per_thread = seed % 7 < 3 ? 1 : kWorkPerThread;
    return find_handler<Host>(target)->run(call, {isa, pool, work_per_thread});
  };
  const auto plan = [isa](const std::string& target, const Call& call) {
    return find_handler<Host>(target)->plan(call, {isa, {64, {}}});
  };
  return {isa.name, has_target<Host>, run, plan, true};
}

#ifdef GRADOPS_DRIVER_CUDA
Backend emulated() {
  const auto plan = [](const std::string& target, const Call& call) {
    return find_handler<cuda::Stream>(target)->plan(call, {});
  };
  const auto run = [plan](const std::string& target, Call& call, Index seed) {
    emulator::Settings& settings = emulator::settings() = {.reversed = seed % 3 == 1};
    if (seed % 5 == 0) settings.most_grid_blocks = 3, settings.largest_narrow_index = 0;
    if (seed % 4 == 1) settings.wanted_threads = 8;
    // Any workspace must do, so it is sometimes less than was asked for.
    const std::optional<Index> wanted = plan(target, call).workspace_bytes;
    const Index bytes = wanted.value_or(0) / (seed % 7 ? 1 : 3);
    std::vector<std::byte> workspace(bytes);
    if (wanted) call.results.push_back({workspace.data(), {&bytes, 1}, DType::kUInt8});
    return emulator::run(*find_handler<cuda::Stream>(target), call);
  };
  return {"cuda", has_target<cuda::Stream>, run, plan, false};
}
#endif

std::vector<Backend> backends(const std::string& only) {
  std::vector<Backend> all;
  for (const Isa* isa : runnable_isas()) all.push_back(on_cpu(*isa));
  all.push_back(on_cpu(with_dot(Build::baseline, "pairedbf16", paired::kBFloat16Dot)));
#ifdef GRADOPS_WIDE_BUILD
  all.push_back(on_cpu(isa_of(Build::wide, "wide")));
  all.push_back(on_cpu(with_dot(Build::wide, "widebf16", wide::kBFloat16Dot)));
#endif
#ifdef GRADOPS_DRIVER_CUDA
  all.push_back(emulated());
#endif
  std::erase_if(all, [&](const Backend& backend) { return !only.empty() && backend.name != only; });
  return all;
}

// A check's arrays in memory. Its results start with every bit wrong.
class Trial {
 public:
  Trial(const Check& check, DType floats)
      : check_(check), target_("gradops_" + check.target + "_v1") {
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

  bool suits(const Backend& backend) const {
    if (check_.for_cuda_only) return !backend.is_cpu && !check_.for_cpu_only;
    if (!has_target<Host>(target_)) throw std::out_of_range(target_);
    // The other types would repeat another backend.
    if (backend.name.ends_with("bf16") && call_.results[0].dtype != DType::kBFloat16) return false;
    return backend.has(target_) && (backend.is_cpu || !check_.for_cpu_only);
  }

  // The name of the kernel, or "refused".
  std::string run(const Backend& backend, Index seed) {
    for (size_t i = 0; i < results_.size(); ++i) {
      std::transform(wanted_[i].begin(), wanted_[i].end(), results_[i].begin(), std::bit_not());
    }
    FakeCall call = call_;
    force_conv_kernel(check_.kernel);
    try {
      return backend.run(target_, call, seed);
    } catch (const std::invalid_argument&) {
      return "refused";
    }
  }

  bool is_right(const std::string& kernel) const {
    if (kernel == "winograd") return is_near();
    return kernel != "refused" && (results_ == wanted_ || differs_only_in_nans());
  }

  // "planned" or "refused". UBSan reports any overflow on the way.
  std::string plan(const Backend& backend) const {
    force_conv_kernel({});
    try {
      const Plan plan = backend.plan(target_, call_);
      if (min(plan.workspace_bytes.value_or(0), plan.scratch_bytes) < 0) {
        throw std::runtime_error("a plan of negative size");
      }
      return "planned";
    } catch (const std::invalid_argument&) {
      return "refused";
    }
  }

  // Whether a backend with few native layouts may refuse it.
  bool needs_layouts() const {
    return (check_.target.starts_with("conv_") || check_.target == "bias_grad") &&
           (call_.optional_flag("channels_first") || call_.optional_flag("filters_first"));
  }

 private:
  using Storage = std::vector<std::vector<std::byte>>;

  // A convolution's NaN may have any bits.
  bool differs_only_in_nans() const {
    if (!check_.target.starts_with("conv_") || results_.size() > 1) return false;
    const DType dtype = call_.results[0].dtype;
    const Index bytes = dtype_bytes(dtype);
    for (Index i = 0; i < std::ssize(check_.results[0].values); ++i) {
      const bool is_right =
          std::isnan(check_.results[0].values[i])
              ? std::isnan(decode(results_[0], dtype, i))
              : !std::memcmp(&results_[0][i * bytes], &wanted_[0][i * bytes], bytes);
      if (!is_right) return false;
    }
    return true;
  }

  bool is_near() const {
    const DType dtype = call_.results[0].dtype;
    if (dtype == DType::kFloat64 || !call_.optional_flag("winograd")) return false;
    const double rounding = dtype == DType::kFloat32   ? 0
                            : dtype == DType::kFloat16 ? 0x1p-11
                                                       : 0x1p-8;
    const std::vector<double>& values = check_.results[0].values;
    double largest = 0;
    for (double value : values) {
      if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    }
    for (Index i = 0; i < std::ssize(values); ++i) {
      const double got = decode(results_[0], dtype, i), want = values[i];
      const double allowed = kWinogradError * largest + rounding * std::abs(want);
      const bool is_right = std::isnan(want)   ? std::isnan(got)
                            : std::isinf(want) ? got == want
                                               : std::abs(got - want) <= allowed;
      if (!is_right) return false;
    }
    return true;
  }

  const Check& check_;
  const std::string target_;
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
      if (!trial.suits(backend)) continue;
      report.record(check, seed, backend, [&] {
        const std::string kernel = trial.run(backend, seed);
        const bool may_refuse = trial.needs_layouts() && !backend.is_cpu;
        if (kernel == "refused" ? may_refuse : trial.is_right(kernel)) return kernel;
        throw std::runtime_error("a wrong result: " + kernel);
      });
      report.record(vast, seed, backend, [&] { return "vast_" + vast_trial.plan(backend); });
    }
    for (Index i = 0; i < kMutationsPerCheck && !check.for_cpu_only; ++i) {
      const Check mistaken = mutated(check, random);
      const Backend& backend = backends[random.between(0, std::ssize(backends) - 1)];
      if (!trial.suits(backend)) continue;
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
  std::cout << "default instruction set: " << current_isa().name << std::endl;
  testing::Report report;
  for (Index seed = first; seed < first + count && !backends.empty(); ++seed) {
    // A sanitizer ends the process, so this is the only sign of where.
    std::cerr << "seed " << seed << '\r';
    testing::run_seed(seed, backends, report);
  }
  return report.finish();
}
