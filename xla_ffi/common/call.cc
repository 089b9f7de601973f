#include "common/call.h"

#include <algorithm>

namespace gradops {
namespace {

void check_count(const char* what, Index count, Range allowed) {
  require(allowed.begin <= count && count <= allowed.end, "got ", count, " ", what,
          "; it takes from ", allowed.begin, " to ", allowed.end);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr const char* kNames[] = {"float32", "float64", "bfloat16", "float16",
                                    "uint8",   "int32",   "bool",     "(unsupported)"};
  return out << kNames[static_cast<int>(dtype)];
}

Index dtype_bytes(DType dtype) {
  constexpr Index kBytes[] = {4, 8, 2, 2, 1, 4, 1, 0};
  return kBytes[static_cast<int>(dtype)];
}

Index Buffer::problem_step() const {
  return problems() <= 1 ? 0 : product(shape.slice({1, shape.size}));
}

Element result_element(const Call& call) {
  require(!call.results.empty(), "got no results");
  const DType dtype = call.results[0].dtype;
  require(static_cast<int>(dtype) < kElementCount, "the result has dtype ", dtype,
          "; it must be float32, float64, bfloat16 or float16");
  return static_cast<Element>(dtype);
}

PaddingMode Call::padding_mode(const char* name) const {
  const Index mode = has(name) ? integer(name) : 0, last = static_cast<Index>(PaddingMode::kWrap);
  require(0 <= mode && mode <= last, name, " is ", mode, "; it must be from 0 to ", last);
  return static_cast<PaddingMode>(mode);
}

WindowAttributes Call::window_attributes() const {
  return {integers("window"),      integers("stride"),       integers("dilation"),
          integers("padding_low"), integers("padding_high"), integers("overhang")};
}

void Call::check_counts(Range operand_counts, Range result_counts) const {
  check_count("operands", std::ssize(operands), operand_counts);
  check_count(has_workspace ? "results beside the workspace" : "results", std::ssize(results),
              result_counts);
}

void Call::check_operand(const char* name, const Buffer& operand) const {
  require(operand.dtype == results[0].dtype, name, " has dtype ", operand.dtype,
          "; it must have the result's, ", results[0].dtype);
  check_problems(name, operand.shape, results[0].problems());
}

void check_companion(const char* name, const Buffer& buffer, DType dtype, const Buffer& like,
                     Index problems) {
  require(buffer.dtype == dtype, name, " has dtype ", buffer.dtype, "; it must have ", dtype);
  require(buffer.shape.size == like.shape.size &&
              std::equal(buffer.shape.begin() + 1, buffer.shape.end(), like.shape.begin() + 1),
          name, " has shape ", buffer.shape, "; it must have ", like.shape);
  check_problems(name, buffer.shape, problems);
}

}  // namespace gradops
