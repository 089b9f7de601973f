#include "ops/chain/cpu/band.h"

#include <algorithm>
#include <string_view>

namespace gradops {
namespace {

Range share_of(Index total, Index part, Index parts) {
  return {total * part / parts, total * (part + 1) / parts};
}

Range hull(Range a, Range b) {
  return b.size() == 0 ? a : Range{min(a.begin, b.begin), max(a.end, b.end)};
}

Range within(Range rows, Index total) {
  const Index begin = clamp(rows.begin, 0, total);
  return {begin, clamp(rows.end, begin, total)};
}

// The inputs that these outputs read, padding included.
Range reach(const Axis& axis, Range outputs) {
  return {outputs.begin * axis.stride - axis.low,
          (outputs.end - 1) * axis.stride - axis.low + axis.extent()};
}

// Whether that operand of the link lies along the inputs of its Axis.
bool is_input(const Link& link, Index operand) {
  return link.kind == LinkKind::kForward || (link.kind == LinkKind::kWeightGrad && operand == 0);
}

}  // namespace

Band::Band(const ChainCall& whole, Index number) : chain(whole), held_(whole.arrays.size()) {
  parts_ = max(chain.bands / chain.images, 1), part_ = number % parts_;
  images = share_of(chain.images, number / parts_, chain.bands / parts_);
  for (Index i = 0; i < std::ssize(held_); ++i) {
    if (chain.arrays[i].cut == Cut::kByRow) held_[i] = own(chain.arrays[i].rows());
  }
  for (auto link = chain.links.rbegin(); link != chain.links.rend(); ++link) {
    const Rows rows = rows_for(*link);
    const bool is_input_grad = link->kind == LinkKind::kInputGrad;
    // All of its results are made for the same rows.
    for (const Index place : link->results) held_[place] = is_input_grad ? rows.input : rows.output;
    for (Index i = 0; const Index place : link->operands) {
      held_[place] = hull(held_[place], is_input(*link, i++) ? rows.input : rows.output);
    }
  }
}

Range Band::own(Index rows) const { return share_of(rows, part_, parts_); }

Band::Rows Band::rows_for(const Link& link) const {
  const Axis& axis = link.axis;
  if (parts_ == 1) return {{0, axis.input}, {0, axis.output}};
  const bool is_input_grad = link.kind == LinkKind::kInputGrad;
  Range made = own(is_input_grad ? axis.input : axis.output);
  for (const Index place : link.results) {
    if (chain.arrays[place].is_inner) made = hull(made, held_[place]);
  }
  if (!is_input_grad) return {within(reach(axis, made), axis.input), made};
  const Range reaching{ceil_div(made.begin + axis.low - axis.extent() + 1, axis.stride),
                       floor_div(made.end - 1 + axis.low, axis.stride) + 1};
  return {made, within(reaching, axis.output)};
}

Index Band::bytes_of(Index array, Range rows) const {
  const ChainArray& own = chain.arrays[array];
  const Index bytes = product(own.buffer.shape) * dtype_bytes(own.buffer.dtype);
  if (own.cut == Cut::kWhole) return bytes;
  const Index of_image = bytes / chain.images;
  return images.size() * (own.cut == Cut::kByRow ? of_image / own.rows() * rows.size() : of_image);
}

LinkCall::LinkCall(const Band& band, const Link& link, List<void*> places)
    : band_(band), link_(link), rows_(band.rows_for(link)) {
  shapes_.reserve(link.operands.size + link.results.size);
  for (Index i = 0; const Index array : link.operands) {
    const Range rows = is_input(link, i++) ? rows_.input : rows_.output;
    operands.push_back(part_of(array, rows, places[array]));
  }
  const Range rows = link.kind == LinkKind::kInputGrad ? rows_.input : rows_.output;
  for (const Index array : link.results) results.push_back(part_of(array, rows, places[array]));
}

Buffer LinkCall::part_of(Index array, Range rows, void* place) {
  const auto& [whole, cut, is_inner] = band_.chain.arrays[array];
  if (cut == Cut::kWhole) return {place ? place : whole.data, whole.shape, whole.dtype};
  Sizes& shape = shapes_.emplace_back();
  std::ranges::copy(whole.shape, shape.begin());
  const Index image_bytes = product(whole.shape) / shape[kImageAxis] * dtype_bytes(whole.dtype);
  Index offset = is_inner ? 0 : band_.images.begin * image_bytes;
  shape[kImageAxis] = band_.images.size();
  if (cut == Cut::kByRow) {
    const Index first = rows.begin - (is_inner ? band_.rows_of(array).begin : 0);
    offset += rows.size() == 0 ? 0 : first * (image_bytes / shape[kRowAxis]);
    shape[kRowAxis] = rows.size();
  }
  // A call that is only planned has no data.
  void* const data = is_inner ? place : whole.data;
  return {data ? advance(data, offset) : nullptr, {shape.data(), whole.shape.size}, whole.dtype};
}

Shape LinkCall::integers(const char* name) const {
  const Shape given = outer().integers(own(name).c_str());
  const auto copy_in = [&](Sizes& sizes) {
    std::ranges::copy(given, sizes.begin());
    return Shape{sizes.data(), given.size};
  };
  const std::string_view wanted = name;
  const auto [input, output] = rows_;
  if (link_.kind == LinkKind::kLoop) {
    if (wanted != "sizes") return given;
    const Shape sizes = copy_in(sizes_);
    sizes_[0] = band_.images.size(), sizes_[1] = given[1] / link_.axis.output * output.size();
    return sizes;
  }
  const bool is_low = wanted == "padding_low";
  if (band_.parts_ == 1 || !(is_low || wanted == "padding_high")) return given;
  Sizes& padding = is_low ? padding_low_ : padding_high_;
  const Shape shape = copy_in(padding);
  const Range padded =
      output.size() > 0 ? reach(link_.axis, output) : Range{input.begin, input.begin};
  padding[0] = is_low ? input.begin - padded.begin : padded.end - input.end;
  return shape;
}

}  // namespace gradops
