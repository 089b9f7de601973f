// Checks how a chain's links fit together. Each link's own parser checks the rest, for each band.
#include <algorithm>

#include "ops/chain/targets.h"

namespace gradops {
namespace {

template <class Enum>
Enum checked_number(const char* name, Index number, Enum last) {
  require(0 <= number && number <= static_cast<Index>(last), name, " has the unknown entry ",
          number);
  return static_cast<Enum>(number);
}

void add_arrays(ChainCall& chain, const Call& call) {
  const Shape cuts = call.integers("cuts");
  const Index outer = std::ssize(call.operands) + std::ssize(call.results);
  require(outer <= cuts.size && cuts.size <= kMostChainArrays, "cuts has ", cuts.size,
          " entries; it needs one for each array, of at most ", kMostChainArrays);
  const Shape dtypes = cuts.size > outer ? call.integers("inner_dtypes") : Shape{};
  require(dtypes.size == cuts.size - outer, "inner_dtypes is ", dtypes, "; cuts leaves ",
          cuts.size - outer, " inner arrays");
  for (Index i = 0; i < cuts.size; ++i) {
    const Index result = i - std::ssize(call.operands), inner = i - outer;
    ChainArray array{{}, checked_number("cuts", cuts[i], Cut::kByRow), inner >= 0};
    array.buffer =
        result < 0 ? call.operands[i]
        : inner < 0
            ? call.results[result]
            : Buffer{nullptr, call.integers(("inner" + std::to_string(inner) + "_shape").c_str()),
                     checked_number("inner_dtypes", dtypes[inner], DType::kBool)};
    const auto& [data, shape, dtype] = array.buffer;
    check_shape("an array", shape, array.cut == Cut::kWhole ? 0 : kOtherAxes, kOtherAxes + 3);
    require(product(shape) > 0 && dtype != DType::kOther, "an array is empty or has dtype ", dtype);
    const bool is_sum = inner < 0 && array.cut == Cut::kWhole && dtype == DType::kFloat32;
    require(result < 0 || is_sum || array.cut == Cut::kByRow, "array ", i,
            " is written, so it must be cut by row, or be a float32 result that is whole");
    if (array.cut != Cut::kWhole && chain.images == 0) chain.images = shape[kImageAxis];
    require(array.cut == Cut::kWhole || (shape[0] == 1 && shape[kImageAxis] == chain.images),
            "an array that is cut has shape ", shape, "; it must start with 1 and ", chain.images);
    chain.arrays.push_back(array);
  }
}

Axis axis_of_loop(const ChainCall& chain, const Link& loop) {
  Index rows = 0;
  for (const Shape places : {loop.operands, loop.results}) {
    for (const Index place : places) {
      const ChainArray& array = chain.arrays[place];
      if (array.cut != Cut::kByRow) continue;
      require(rows == 0 || rows == array.rows(), "a loop's arrays differ in their rows");
      rows = array.rows();
    }
  }
  const Shape sizes = chain.attributes.integers((loop.prefix + "sizes").c_str());
  check_attribute("sizes", sizes, 3, 1);
  require(rows > 0 && sizes[0] == chain.images && sizes[1] % rows == 0, "a loop has the sizes ",
          sizes, "; they must start with the images, and a multiple of its arrays' rows");
  return {.input = rows, .output = rows};
}

Axis axis_of_layer(const ChainCall& chain, const Link& layer) {
  require(layer.operands.size >= 2 && layer.results.size == 1,
          "a layer needs two operands and one result");
  const ChainArray &first = chain.arrays[layer.operands[0]],
                   &second = chain.arrays[layer.operands[1]],
                   &result = chain.arrays[layer.results[0]];
  const bool is_input_grad = layer.kind == LinkKind::kInputGrad,
             is_weight_grad = layer.kind == LinkKind::kWeightGrad;
  const ChainArray &x = is_input_grad ? result : first, &w = is_weight_grad ? result : second,
                   &y = is_input_grad    ? first
                        : is_weight_grad ? second
                                         : result;
  require(x.cut == Cut::kByRow && y.cut == Cut::kByRow && w.cut == Cut::kWhole,
          "a layer's images must be cut by row, and its weights whole");
  const Call& call = chain.attributes;
  const auto name = [&](const char* own) { return layer.prefix + own; };
  require(!call.optional_flag(name("channels_first").c_str()) &&
              call.padding_mode(name("padding_mode").c_str()) == PaddingMode::kConstant,
          "a layer in a chain must be channels last, and be padded with zeros");
  const Index rank = check_batches(x.buffer.shape, y.buffer.shape, "y"), no_overhang[kAxes] = {};
  check_shape("w", w.buffer.shape, rank + kOtherAxes, rank + kOtherAxes);
  const Index first_tap = call.optional_flag(name("filters_first").c_str()) ? 3 : 1;
  const auto list = [&](const char* own) { return call.integers(name(own).c_str()); };
  const WindowAttributes attributes{w.buffer.shape.slice({first_tap, first_tap + rank}),
                                    list("stride"),
                                    list("dilation"),
                                    list("padding_low"),
                                    list("padding_high"),
                                    {no_overhang, rank}};
  return checked_window(x.buffer.shape, y.buffer.shape, attributes).axes[kAxes - rank];
}

void add_links(ChainCall& chain, const Call& call) {
  const Shape kinds = call.integers("links");
  require(1 <= kinds.size && kinds.size <= kMostLinks, "links has ", kinds.size,
          " entries; it must have from 1 to ", kMostLinks);
  enum State { kUnwritten, kReadable, kSum };
  std::vector<State> states(chain.arrays.size(), kUnwritten);
  std::fill_n(states.begin(), call.operands.size(), kReadable);
  const auto is = [&](Index place, State state) {
    return 0 <= place && place < std::ssize(states) && states[place] == state;
  };
  for (Index i = 0; i < kinds.size; ++i) {
    const std::string prefix = "link" + std::to_string(i) + "_";
    Link link{checked_number("links", kinds[i], LinkKind::kWeightGrad),
              prefix,
              call.integers((prefix + "operands").c_str()),
              call.integers((prefix + "results").c_str()),
              {}};
    require(max(link.operands.size, link.results.size) <= kMostChainArrays, "link ", i,
            " has more than ", kMostChainArrays, " arrays");
    for (const Index place : link.operands) {
      require(is(place, kReadable), "link ", i, " reads array ", place,
              ", which is a sum or has not been written");
    }
    for (const Index place : link.results) {
      require(is(place, kUnwritten), "link ", i, " writes array ", place,
              ", which does not exist or has been written");
      states[place] = chain.arrays[place].cut == Cut::kWhole ? kSum : kReadable;
    }
    link.axis =
        link.kind == LinkKind::kLoop ? axis_of_loop(chain, link) : axis_of_layer(chain, link);
    chain.links.push_back(link);
  }
  require(std::ranges::count(states, kUnwritten) == 0, "no link writes one of the arrays");
}

// A window reaches into the rows of other bands. Those are computed again, so they must be nowhere
// that other bands write, and in no sum.
void check_overlaps(const ChainCall& chain) {
  std::vector<bool> overlaps(chain.arrays.size());
  for (auto link = chain.links.rbegin(); link != chain.links.rend(); ++link) {
    bool makes_more = false, is_inner = true;
    for (const Index place : link->results) {
      makes_more |= overlaps[place], is_inner &= chain.arrays[place].is_inner;
    }
    require(!makes_more || is_inner, "a link whose result a window reads may have only inner ones");
    const Axis& axis = link->axis;
    const bool has_window = axis.window > 1 || axis.input != axis.output || axis.low != 0 ||
                            (axis.stride > 1 && axis.output > 1);
    for (Index i = 0; i < link->operands.size; ++i) {
      if (makes_more || (has_window && i == 0)) overlaps[link->operands[i]] = true;
    }
  }
}

ChainCall chain(const Call& call) {
  call.check_counts({1, kMostChainArrays}, {1, kMostChainArrays});
  ChainCall chain{call, {}, {}, 0, call.integer("bands"), call.integer("slices")};
  add_arrays(chain, call);
  add_links(chain, call);
  require(1 <= chain.slices && chain.slices <= chain.bands && chain.bands <= kMostBands,
          "there are ", chain.slices, " slices of ", chain.bands,
          " bands; each needs one, of at most ", kMostBands);
  if (chain.bands <= chain.images) return chain;
  for (const ChainArray& array : chain.arrays) {
    require(chain.bands % chain.images == 0 &&
                (array.cut != Cut::kByRow || chain.bands / chain.images <= array.rows()),
            "bands is ", chain.bands, "; each image needs as many, and each band a row");
  }
  check_overlaps(chain);
  return chain;
}

}  // namespace

constinit const Target<ChainCall> kChain{"gradops_chain_v1", chain,
                                         [](const Call&) { return Element::kFloat32; }};

}  // namespace gradops
