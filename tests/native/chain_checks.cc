// Random chains round a depthwise layer, and random product chains, with results from plain loops.
#include "harness.h"
#include "ops/chain/call.h"
#include "ops/loop/call.h"

namespace gradops::testing {

// From x, dy, w and a scale for each image, a loop makes a = x * scale. The layer's three passes
// follow, and a last loop adds dx * x over all pixels.
Check random_chain(Random& random) {
  const Index images = random.among({1, 2, 5}), rows = random.between(6, 30),
              width = random.among({1, 3}), channels = random.among({1, 5, 24}),
              taps = random.between(1, 3), stride = random.between(1, 3),
              dilation = random.between(1, 2), low = random.between(-1, 4),
              high = random.between(0, 4);
  const Index outputs = (rows + low + high - (taps - 1) * dilation - 1) / stride + 1;
  Array x = random.integers({1, images, rows, width, channels}),
        dy = random.integers({1, images, outputs, width, channels}),
        w = random.integers({1, taps, 1, 1, channels}),
        scale = random.integers({1, images, channels}), y(dy.shape), dx(x.shape), dw(w.shape),
        total({channels});
  for (Index place = 0; place < std::ssize(y.values); ++place) {
    Index image = place;
    const Index channel = take_coordinate(image, channels), column = take_coordinate(image, width),
                output = take_coordinate(image, outputs);
    for (Index tap = 0; tap < taps; ++tap) {
      const Index row = output * stride + tap * dilation - low, weight = tap * channels + channel;
      if (row < 0 || row >= rows) continue;
      const Index input = ((image * rows + row) * width + column) * channels + channel;
      const double a = x.values[input] * scale.values[image * channels + channel];
      y.values[place] += a * w.values[weight];
      dw.values[weight] += a * dy.values[place];
      dx.values[input] += dy.values[place] * w.values[weight];
      total.values[channel] += dy.values[place] * w.values[weight] * x.values[input];
    }
  }

  enum { kX, kDy, kW, kScale, kY, kDx, kDw, kTotal, kA };
  Check check{"chain", {x, dy, w, scale}, {y, dx, dw, total}};
  for (auto* arrays : {&check.operands, &check.results}) {
    for (Array& array : *arrays) array.dtype = DType::kFloat32;
  }
  const Index bands =
      random.one_in(3) ? random.between(1, images) : images * random.between(1, min(rows, outputs));
  auto& attributes =
      check.attributes = {{"links", {0, 1, 2, 3, 0}}, {"cuts", {2, 2, 0, 1, 2, 2, 0, 0, 2}},
                          {"bands", {bands}},         {"slices", {random.between(1, bands)}},
                          {"inner_dtypes", {0}},      {"inner0_shape", x.shape}};
  const Sizes arrays[][3] = {{{kX, kScale}, {kA}, {7, 5, 7}},
                             {{kA, kW}, {kY}},
                             {{kDy, kW}, {kDx}},
                             {{kA, kDy}, {kDw}},
                             {{kDx, kX}, {kTotal}, {7, 7, 1}}};
  for (int i = 0; const auto& [operands, results, axes] : arrays) {
    const std::string link = "link" + std::to_string(i++) + "_";
    attributes[link + "operands"] = operands, attributes[link + "results"] = results;
    if (axes.empty()) {
      attributes[link + "stride"] = {stride, 1}, attributes[link + "dilation"] = {dilation, 1};
      attributes[link + "padding_low"] = {low, 0}, attributes[link + "padding_high"] = {high, 0};
      attributes[link + "groups"] = {channels};
      continue;
    }
    attributes[link + "sizes"] = {images, rows * width, channels};
    attributes[link + "axes"] = axes, attributes[link + "result_values"] = {2};
    attributes[link + "code"] = {0, 0, 0, 0, 0, 1, 0, 0, Index(Operation::kMultiply), 0, 1, 0};
  }
  return check;
}

// With s = q transpose(k), a loop finds each row's maximum m, and another p = (s == m) in place of
// s. The results are m, p k and transpose(p) q. The heads lie between the rows and the columns.
Check random_product_chain(Random& random) {
  const Index heads = random.among({1, 3}), rows = random.among({1, 7, 50}),
              keys = random.among({2, 16, 37, 400}), depth = random.among({1, 5, 16, 70});
  Array q = random.integers({rows, heads, depth}), k = random.integers({keys, heads, depth}),
        largest({heads, rows}, -INFINITY), by_row(q.shape), by_key(k.shape);
  for (Index row = 0; row < rows * heads; ++row) {
    const Index head = row % heads;
    double& m = largest.values[head * rows + row / heads];
    for (const bool has_maximum : {false, true}) {
      for (Index key = head; key < keys * heads; key += heads) {
        double s = 0;
        for (Index d = 0; d < depth; ++d)
          s += q.values[row * depth + d] * k.values[key * depth + d];
        m = std::max(m, s);
        for (Index d = 0; has_maximum && s == m && d < depth; ++d) {
          by_row.values[row * depth + d] += k.values[key * depth + d];
          by_key.values[key * depth + d] += q.values[row * depth + d];
        }
      }
    }
  }

  enum { kQ, kTransposedK, kK, kLargest, kByRow, kByKey, kScores };
  Check check{"product_chain", {q, k, k}, {largest, by_row, by_key}};
  for (auto* arrays : {&check.operands, &check.results}) {
    for (Array& array : *arrays) array.dtype = DType::kFloat32;
  }
  const Index pitch = heads * depth, kEqual = Index(Operation::kEqual),
              kAnd = Index(Operation::kAnd);
  auto& attributes = check.attributes = {
      {"batch", {heads}},
      {"rows", {rows}},
      {"block_rows", {random.between(1, rows)}},
      {"links", {1, 0, 0, 1, 2}},
      {"inner_columns", {keys}},
      {"link1_code", {0, 0, 0, 0}},
      {"link1_result_values", {0}},
      {"link1_maxima", {0}},
      {"link2_code", {0, 0, 0, 0, 0, 1, 0, 0, kEqual, 0, 1, 0, 1, 0x3f800000, 0, 0, kAnd, 2, 3, 0}},
      {"link2_result_values", {4}}};
  const Sizes cut{0, depth, 0, pitch, 1, depth}, whole{keys, depth, 0, pitch, 1, depth};
  for (const Sizes& own :
       {cut, {depth, keys, 0, 1, pitch, depth}, whole, {0, 1, 0, 1, 1, rows}, cut, whole}) {
    attributes["matrices"].insert(attributes["matrices"].end(), own.begin(), own.end());
  }
  const Sizes arrays[][2] = {{{kQ, kTransposedK}, {kScores}},
                             {{kScores}, {kLargest}},
                             {{kScores, kLargest}, {kScores}},
                             {{kScores, kK}, {kByRow}},
                             {{kScores, kQ}, {kByKey}}};
  for (int i = 0; const auto& [operands, results] : arrays) {
    const std::string link = "link" + std::to_string(i++) + "_";
    attributes[link + "operands"] = operands, attributes[link + "results"] = results;
  }
  return check;
}

}  // namespace gradops::testing
