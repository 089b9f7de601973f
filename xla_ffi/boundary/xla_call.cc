#include "boundary/xla_call.h"

#include <list>
#include <new>

namespace gradops {
namespace {

Shape to_shape(ffi::Span<const Index> values) {
  return {values.begin(), static_cast<Index>(values.size())};
}

DType to_dtype(ffi::DataType type) {
  constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::F64, ffi::BF16, ffi::F16,
                                      ffi::U8,  ffi::S32, ffi::PRED};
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
    if (attributes.contains("two_problem_axes") && attribute<bool>("two_problem_axes")) {
      for (Buffer& buffer : operands) merge_problem_axes(buffer);
      for (Buffer& buffer : results) merge_problem_axes(buffer);
    }
  }

  Shape integers(const char* name) const override {
    return to_shape(attribute<ffi::Span<const Index>>(name));
  }
  Index integer(const char* name) const override { return attribute<Index>(name); }
  double real(const char* name) const override { return attribute<double>(name); }
  bool flag(const char* name) const override { return attribute<bool>(name); }
  bool has(const char* name) const override { return attributes_.contains(name); }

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

  // XLA shards only leading axes, and a mapped call on many devices has two of those to shard.
  void merge_problem_axes(Buffer& buffer) {
    const Shape shape = buffer.shape;
    check_shape("with two_problem_axes, an array", shape, 2, kMostAxes + 1);
    std::vector<Index>& merged = merged_shapes_.emplace_back(shape.begin() + 1, shape.end());
    merged[0] *= shape[0];
    buffer.shape = {merged.data(), std::ssize(merged)};
  }

  ffi::Dictionary attributes_;
  std::list<std::vector<Index>> merged_shapes_;
};

}  // namespace

ffi::Error serve(const char* target, ffi::RemainingArgs args, ffi::RemainingRets rets,
                 ffi::Dictionary attributes, const std::function<void(Call&)>& run) {
  const auto error = [&](ffi::ErrorCode code, const char* message) {
    return ffi::Error(code, std::string(target) + ": " + message);
  };
  try {
    XlaCall call(args, rets, attributes);
    run(call);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& fault) {
    return error(ffi::ErrorCode::kInvalidArgument, fault.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch");
  } catch (const std::exception& fault) {
    return error(ffi::ErrorCode::kInternal, fault.what());
  }
}

}  // namespace gradops
