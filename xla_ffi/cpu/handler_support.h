// The boundary between XLA and the planners: buffers in, errors out.
#pragma once

#include <functional>

#include "common/check.h"
#include "cpu/handlers.h"
#include "cpu/machine.h"
#include "cpu/parallel_for.h"
#include "xla/ffi/api/ffi.h"

namespace gradops {

namespace ffi = xla::ffi;

using Ints = ffi::Span<const Index>;

inline Shape to_shape(Ints values) { return {values.begin(), static_cast<Index>(values.size())}; }
inline Shape shape_of(const ffi::AnyBuffer& buffer) { return to_shape(buffer.dimensions()); }

// These expect a buffer whose shape has been checked.
Operand to_operand(const ffi::AnyBuffer& buffer);
Result to_result(const ffi::AnyBuffer& buffer);

void check_same_type(const char* name, const ffi::AnyBuffer& buffer, const ffi::AnyBuffer& result);

// Returns the name of the kernel that it ran.
using HandlerBody = std::function<const char*(const Machine&, const ThreadPool&)>;

// Runs `body` for the element type of `result`, and turns any exception into an error.
ffi::Error serve(const char* target, ffi::ThreadPool& pool, const ffi::AnyBuffer& result,
                 const HandlerBody& body);

// Gives a bound handler the C entry point that XLA calls.
template <auto kBind, auto kFunction>
Target make_target(const char* name) {
  XLA_FFI_Handler* const entry = [](XLA_FFI_CallFrame* frame) {
    static const auto* const handler = kBind().To(kFunction).release();
    return handler->Call(frame);
  };
  return {name, reinterpret_cast<void*>(entry)};
}

}  // namespace gradops
