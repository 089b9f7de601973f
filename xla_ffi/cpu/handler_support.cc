#include "cpu/handler_support.h"

#include <mutex>
#include <new>

namespace gradops {
namespace {

struct RunCounts {
  std::mutex mutex;
  std::map<std::pair<const char*, const char*>, Index> by_literals;
};

// Never destroyed: XLA's threads may still be in a handler when the process exits.
RunCounts& run_counts() {
  static auto* const counts = new RunCounts;
  return *counts;
}

Element element_of(const ffi::AnyBuffer& result) {
  switch (result.element_type()) {
    case ffi::F32:
      return Element::kFloat32;
    case ffi::F64:
      return Element::kFloat64;
    case ffi::BF16:
      return Element::kBFloat16;
    default:
      require(result.element_type() == ffi::F16, "the result has dtype ", result.element_type(),
              "; it must be float32, float64, bfloat16 or float16");
      return Element::kFloat16;
  }
}

Index problem_step(const ffi::AnyBuffer& buffer) {
  const Index problems = buffer.dimensions()[0];
  return problems <= 1 ? 0 : buffer.element_count() / problems;
}

}  // namespace

Operand to_operand(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), problem_step(buffer)};
}

Result to_result(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), problem_step(buffer)};
}

void check_same_type(const char* name, const ffi::AnyBuffer& buffer, const ffi::AnyBuffer& result) {
  require(buffer.element_type() == result.element_type(), name, " has dtype ",
          buffer.element_type(), "; it must have the result's, ", result.element_type());
}

ffi::Error serve(const char* target, ffi::ThreadPool& xla_pool, const ffi::AnyBuffer& result,
                 const HandlerBody& body) {
  const auto error = [target](ffi::ErrorCode code, const char* message) {
    return ffi::Error(code, std::string(target) + ": " + message);
  };
  try {
    const ThreadPool pool{max(xla_pool.num_threads(), 1), [&xla_pool](std::function<void()> task) {
                            xla_pool.Schedule([task = std::move(task)] { task(); });
                          }};
    const char* const kernel = body({current_isa(), element_of(result), pool.threads}, pool);
    const std::lock_guard lock(run_counts().mutex);
    ++run_counts().by_literals[{target, kernel}];
    return ffi::Error::Success();
  } catch (const std::invalid_argument& fault) {
    return error(ffi::ErrorCode::kInvalidArgument, fault.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch");
  } catch (const std::exception& fault) {
    return error(ffi::ErrorCode::kInternal, fault.what());
  }
}

std::pair<int, int> ffi_api_version() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

std::map<std::string, Index> kernel_runs() {
  std::map<std::string, Index> runs;
  const std::lock_guard lock(run_counts().mutex);
  for (const auto& [key, count] : run_counts().by_literals) {
    runs[std::string(key.first) + "/" + key.second] += count;
  }
  return runs;
}

}  // namespace gradops
