// The buffers and attributes of one handler call, free of XLA's types. Whatever is asked for and
// missing, or of the wrong kind, throws std::invalid_argument.
#pragma once

#include <vector>

#include "common/check.h"
#include "common/element.h"
#include "common/window.h"

namespace gradops {

// The floats are those of Element, in its order.
enum class DType { kFloat32, kFloat64, kBFloat16, kFloat16, kUInt8, kInt32, kBool, kOther };

std::ostream& operator<<(std::ostream& out, DType dtype);
Index dtype_bytes(DType dtype);

struct Buffer {
  void* data;
  Shape shape;
  DType dtype;

  // These expect a shape that has been checked.
  Index problems() const { return shape[0]; }
  Index channels() const { return shape[shape.size - 1]; }
  Operand operand() const { return {data, problem_step()}; }
  Result result() const { return {data, problem_step()}; }
  Index problem_step() const;
};

class Call {
 public:
  std::vector<Buffer> operands, results;
  bool has_workspace = false;  // which has been taken off the results

  virtual Shape integers(const char* name) const = 0;
  virtual Index integer(const char* name) const = 0;
  virtual double real(const char* name) const = 0;
  virtual bool flag(const char* name) const = 0;
  virtual bool has(const char* name) const = 0;

  bool optional_flag(const char* name) const { return has(name) && flag(name); }

  // kConstant if the call lacks it.
  PaddingMode padding_mode(const char* name) const;

  WindowAttributes window_attributes() const;

  // Both ranges include their ends.
  void check_counts(Range operand_counts, Range result_counts = {1, 1}) const;
  // That an operand has the first result's dtype and fits its problem axis. Both shapes must have
  // been checked.
  void check_operand(const char* name, const Buffer& operand) const;

 protected:
  ~Call() = default;
};

// The float type of the first result.
Element result_element(const Call& call);

// That `buffer` has `dtype`, and the shape of `like` after the problem axis.
void check_companion(const char* name, const Buffer& buffer, DType dtype, const Buffer& like,
                     Index problems);

}  // namespace gradops
