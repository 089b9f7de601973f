#include "cpu/xla_boundary.h"

#include <mutex>
#include <new>

#include "cpu/handlers.h"
#include "xla/ffi/api/ffi.h"

namespace gradops {
namespace {

namespace ffi = xla::ffi;

Shape to_shape(ffi::Span<const Index> values) {
  return {values.begin(), static_cast<Index>(values.size())};
}

DType to_dtype(ffi::DataType type) {
  constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::F64, ffi::BF16, ffi::F16, ffi::U8, ffi::S32};
  static_assert(std::size(kTypes) == static_cast<int>(DType::kOther));
  return static_cast<DType>(std::find(std::begin(kTypes), std::end(kTypes), type) - kTypes);
}

Buffer to_buffer(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), to_shape(buffer.dimensions()), to_dtype(buffer.element_type())};
}

class XlaCall final : public Call {
 public:
  XlaCall(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes)
      : attributes_(attributes) {
    for (size_t i = 0; i < args.size(); ++i) {
      operands.push_back(to_buffer(present(args.get<ffi::AnyBuffer>(i), "an operand")));
    }
    for (size_t i = 0; i < rets.size(); ++i) {
      results.push_back(to_buffer(*present(rets.get<ffi::AnyBuffer>(i), "a result")));
    }
  }

  Shape integers(const char* name) const override {
    return to_shape(attribute<ffi::Span<const Index>>(name));
  }
  Index integer(const char* name) const override { return attribute<Index>(name); }
  double real(const char* name) const override { return attribute<double>(name); }
  bool flag(const char* name) const override { return attribute<bool>(name); }

 private:
  template <class T>
  static T present(ffi::ErrorOr<T> value, const char* name) {
    require(value.has_value(), name, " is missing or has the wrong type");
    return *value;
  }

  template <class T>
  T attribute(const char* name) const {
    return present(attributes_.get<T>(name), name);
  }

  ffi::Dictionary attributes_;
};

struct RunCounts {
  std::mutex mutex;
  std::map<std::pair<const char*, const char*>, Index> by_literals;
};

// Never destroyed: XLA's threads may still be in a handler when the process exits.
RunCounts& run_counts() {
  static auto* const counts = new RunCounts;
  return *counts;
}

ffi::Error serve(const Target& target, ffi::ThreadPool xla_pool, ffi::RemainingArgs args,
                 ffi::RemainingRets rets, ffi::Dictionary attributes) {
  const auto error = [&](ffi::ErrorCode code, const char* message) {
    return ffi::Error(code, std::string(target.name) + ": " + message);
  };
  try {
    const XlaCall call(args, rets, attributes);
    const ThreadPool pool{max(xla_pool.num_threads(), 1), [&](std::function<void()> task) {
                            xla_pool.Schedule([task = std::move(task)] { task(); });
                          }};
    const char* kernel = target.handler(call, {current_isa(), call.element(), pool.threads}, pool);
    const std::lock_guard lock(run_counts().mutex);
    ++run_counts().by_literals[{target.name, kernel}];
    return ffi::Error::Success();
  } catch (const std::invalid_argument& fault) {
    return error(ffi::ErrorCode::kInvalidArgument, fault.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch");
  } catch (const std::exception& fault) {
    return error(ffi::ErrorCode::kInternal, fault.what());
  }
}

const ffi::Ffi* bind(const Target& target) {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To([&target](auto... parts) { return serve(target, parts...); })
      .release();
}

template <size_t kTarget>
XLA_FFI_Error* entry_point(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler = bind(kTargets[kTarget]);
  return handler->Call(frame);
}

}  // namespace

std::map<std::string, void*> xla_entry_points() {
  return []<size_t... kTarget>(std::index_sequence<kTarget...>) {
    return std::map<std::string, void*>{
        {kTargets[kTarget].name, reinterpret_cast<void*>(entry_point<kTarget>)}...};
  }(std::make_index_sequence<std::size(kTargets)>());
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
