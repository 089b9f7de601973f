// Random calls of every target, with results from plain loops.
#include <algorithm>
#include <span>

#include "harness.h"

namespace gradops::testing {
namespace {

// The cell that a position copies, by stepping back into the axis.
Index walk(PaddingMode mode, Index at, Index size) {
  while (at < 0 || at >= size) {
    const Index end = at < 0 ? 0 : size - 1, inwards = at < 0 ? 1 : -1;
    if (mode == PaddingMode::kEdge || size == 1) return end;
    at = mode == PaddingMode::kWrap ? at + inwards * size
                                    : 2 * end - at - inwards * (mode == PaddingMode::kSymmetric);
  }
  return at;
}

// A window over a batch, as the list of its (output pixel, tap, input pixel) triples.
struct Sliding {
  struct Link {
    Index output, tap, input;
  };
  Index batch;
  Sizes input, output;
  std::map<std::string, Sizes> attributes;
  std::vector<Link> links;
  Index taps = 1;
  PaddingMode mode;

  // kPool has the vast windows too that only a pool can afford. kWinograd suits that method.
  // kLayer and kTiling are the usual 2-D convolutions and pools, which have kernels of their own.
  // kHops has a stride of 16 that divides its sizes, like an STFT's. kLine is 1-D at stride 1.
  enum Kind { kAny, kPool, kAdaptive, kLine, kWinograd, kLayer, kTiling, kHops };

  Sliding(Random& random, Kind kind, Index batch, PaddingMode mode = {})
      : batch(batch), mode(mode) {
    for (Index n = 0; n < batch; ++n) links.push_back({n, 0, n});
    const Index rank = kind >= kWinograd ? 2 : kind == kLine ? 1 : random.between(1, 3);
    const Index window = random.among({1, 3, 3, 3, 5, 7}), stride = random.among({1, 1, 2});
    const Index winograd_window = random.among({3, 3, 3, 4, 5});
    const bool small_tiles =
        kind == kWinograd && random.one_in(mode == PaddingMode::kConstant ? 5 : 2);
    for (Index i = 0; i < rank; ++i) {
      const Index size =
          random.between(!random.one_in(30) || mode != PaddingMode::kConstant, rank == 1   ? 150
                                                                               : rank == 2 ? 33
                                                                                           : 9);
      if (kind == kAdaptive) {
        add_adaptive_axis(size, random.between(1, 9));
      } else if (kind == kWinograd) {
        add_axis(small_tiles ? Axis{6, 0, 3, 1, 1, 1, 1}
                             : draw_winograd_axis(random, winograd_window, stride));
      } else if (kind == kLayer) {
        add_axis({size, 0, window, stride, 1, window / 2, window / 2 - random.one_in(4)});
      } else if (kind == kLine) {
        const Index taps = random.between(2, random.among({4, 32}));
        add_axis({round_up(size, random.among({1, 8})), 0, taps, 1, 1, random.between(0, taps - 1),
                  random.between(0, taps - 1)});
      } else if (kind == kHops) {
        const Index hop = i == 0 ? 1 : 16;
        add_axis({random.between(3, 9) * hop, 0, random.between(1, 3) * hop, hop, 1,
                  random.between(-1, 1) * hop, random.between(-hop, hop)});
      } else if (kind == kTiling) {
        const Index step = random.among({1, 2, 2, 2}), cells = random.one_in(4) ? 1 : step;
        add_axis({random.between(16, 37) * step + random.one_in(2), 0, cells, step, 1,
                  -random.one_in(4), -random.one_in(4)});
      } else {
        Axis axis = draw_axis(random, size, rank);
        if (random.one_in(12) && mode == PaddingMode::kConstant)
          stretch(axis, random, kind == kPool && i == 0);
        add_axis(axis);
      }
    }
  }

  Sizes x(Index problems, Index channels) const { return shape(problems, input, channels); }
  Sizes y(Index problems, Index channels) const { return shape(problems, output, channels); }
  Index image_inputs() const { return product(to_shape(input)); }
  Index image_outputs() const { return product(to_shape(output)); }

 private:
  Sizes shape(Index problems, Sizes sizes, Index channels) const {
    sizes.insert(sizes.begin(), {problems, batch});
    sizes.push_back(channels);
    return sizes;
  }

  static Axis draw_axis(Random& random, Index size, Index rank) {
    const bool padded = !random.one_in(3);
    return {.input = size,
            .window = random.between(1, rank == 1   ? 17
                                        : rank == 2 ? 7
                                                    : 3),
            .stride = random.among({1, 1, 1, 2, 2, 3, 5}),
            .dilation = random.among({1, 1, 1, 1, 2, 3, 11}),
            .low = padded * random.between(-2, 7),
            .high = padded * random.between(-2, 7)};
  }

  // Padding of two steps or more makes an axis causal, and then only the other one has tiles.
  static Axis draw_winograd_axis(Random& random, Index window, Index stride) {
    const Index dilation = stride > 1 ? 1 : random.among({1, 1, 1, 2}),
                most = random.among({1, 1, 1, 3}) * dilation;
    return {.input = random.between(6 * dilation * stride, 30),
            .window = window,
            .stride = stride,
            .dilation = dilation,
            .low = random.between(-1, most),
            .high = random.between(-1, most)};
  }

  // Makes a stride, dilation or window vast, with the padding that keeps the arrays small.
  static void stretch(Axis& axis, Random& random, bool may_widen) {
    const Index vast = random.among({1 << 16, Index{1} << 31, Index{1} << 32, Index{1} << 35}) +
                       random.between(-1, 1);
    const Index kind = random.between(0, 2 + may_widen), extent = axis.extent();
    if (kind == 3) {
      axis.window = random.among({255, 256, 65537, 1 << 27});
    } else if (kind != 0) {
      axis.dilation = vast;
    }
    const Index growth = axis.extent() - extent;
    const Index before = min(growth, random.between(0, axis.window - 1) * axis.dilation);
    axis.low += before, axis.high += growth - before;
    if (kind > 1) return;
    axis.stride = vast;
    axis.low += random.between(0, 2) * vast, axis.high += random.between(0, 2) * vast;
  }

  void add_axis(const Axis& axis) {
    const Index padded = axis.input + axis.low + axis.high;
    const Index outputs = max(0, floor_div(padded - axis.extent(), axis.stride) + 1);
    const std::pair<const char*, Index> entries[] = {
        {"window", axis.window},   {"stride", axis.stride},     {"dilation", axis.dilation},
        {"padding_low", axis.low}, {"padding_high", axis.high}, {"overhang", 0}};
    for (const auto& [name, value] : entries) attributes[name].push_back(value);
    std::vector<Link> along;
    for (Index o = 0; o < outputs; ++o) {
      for (Index tap = 0; mode != PaddingMode::kConstant && tap < axis.window; ++tap) {
        along.push_back(
            {o, tap, walk(mode, o * axis.stride + tap * axis.dilation - axis.low, axis.input)});
      }
      for (Index at = 0; mode == PaddingMode::kConstant && at < axis.input; ++at) {
        const Index reach = at + axis.low - o * axis.stride, tap = reach / axis.dilation;
        if (reach >= 0 && reach % axis.dilation == 0 && tap < axis.window)
          along.push_back({o, tap, at});
      }
    }
    extend(along, axis.input, outputs, axis.window);
  }

  void add_adaptive_axis(Index size, Index outputs) {
    std::vector<Link> along;
    for (Index o = 0; o < outputs; ++o) {
      for (Index at = o * size / outputs; at < ceil_div((o + 1) * size, outputs); ++at) {
        along.push_back({o, 0, at});
      }
    }
    extend(along, size, outputs, 1);
  }

  void extend(const std::vector<Link>& along, Index size, Index outputs, Index window) {
    std::vector<Link> longer;
    for (const Link& a : links) {
      for (const Link& b : along) {
        longer.push_back(
            {a.output * outputs + b.output, a.tap * window + b.tap, a.input * size + b.input});
      }
    }
    links = longer;
    input.push_back(size);
    output.push_back(outputs);
    taps *= window;
  }
};

// Calls visit(problem, link, channel), with each output's links in row-major order.
template <class Visit>
void for_each_link(Index problems, const Sliding& window, Index channels, Visit visit) {
  for (Index p = 0; p < problems; ++p) {
    for (const auto& link : window.links) {
      for (Index c = 0; c < channels; ++c) visit(p, link, c);
    }
  }
}

Array typed(Array array, DType dtype) {
  array.dtype = dtype;
  return array;
}

// Moves the last axis to this place.
void move_last_axis(Array& array, Index place) {
  const Shape shape = to_shape(array.shape);
  const Index moved = array.shape.back(), passed = product(shape.slice({place, shape.size - 1}));
  const std::vector<double> before = array.values;
  for (Index i = 0; i < std::ssize(before); ++i) {
    const Index outer = i / (passed * moved), position = i / moved % passed;
    array.values[(outer * moved + i % moved) * passed + position] = before[i];
  }
  std::rotate(array.shape.begin() + place, array.shape.end() - 1, array.shape.end());
}

// Winograd's method leaves integer weights to the direct one, as designed. These pass for learned,
// yet every type holds them and float32 sums them exactly. A few problems keep their integers.
void make_learned(Array& w, Random& random, bool positive) {
  for (Index p = 0; p < w.shape[0]; ++p) {
    if (random.one_in(6)) continue;
    for (Index i = 0; i < std::ssize(w.values) / w.shape[0]; ++i) {
      const Index sign = positive ? 1 : random.among({-1, 1}), size = random.between(1, 3);
      w.at(p, i) = std::ldexp(sign * size, -random.between(0, 8));
    }
  }
}

// Gives each image a blank corner and a few outliers, so that its tiles get every verdict. Where
// all channels agree and the weights are positive, tiles also fail the check of their sums.
void make_uneven(Array& images, Random& random, bool channels_agree) {
  const Index height = images.shape[2], width = images.shape[3], channels = images.shape[4];
  for (auto pixel = images.values.begin(); pixel != images.values.end();) {
    const Index blank_rows = random.between(0, height), blank_columns = random.between(0, width);
    for (Index i = 0; i < height * width; ++i, pixel += channels) {
      if (channels_agree) std::fill_n(pixel, channels, random.among({-3, -1, 1, 3}));
      const bool blank = i / width < blank_rows && i % width < blank_columns;
      const double factor = blank ? 0 : random.one_in(100) ? 32 : 1;
      for (double& value : std::span(pixel, channels)) value *= factor;
    }
  }
}

// Mostly in a corner, where it meets the padding.
void plant_infinity(Array& array, Random& random) {
  const Index last = std::ssize(array.values) - 1;
  if (last >= 0) array.values[random.among({0, last, random.between(0, last)})] = INFINITY;
}

// Reverses the window, and exchanges the inputs and outputs.
void mirror(Array& weights, Index taps) {
  const std::vector<double> given = weights.values;
  Index &inputs = weights.shape.end()[-2], &outputs = weights.shape.back();
  for (Index i = 0; i < std::ssize(given); ++i) {
    Index rest = i;
    const Index output = take_coordinate(rest, outputs), input = take_coordinate(rest, inputs);
    const Index tap = taps - 1 - take_coordinate(rest, taps);
    weights.values[((rest * taps + tap) * outputs + output) * inputs + input] = given[i];
  }
  std::swap(inputs, outputs);
}

struct Drawer {
  Random random;
  Index problems = random.among({1, 1, 1, 2, 3});
  std::vector<Check> checks = {};

  Index operand_problems() { return random.one_in(2) ? 1 : problems; }
  Index batch() { return random.among({0, 1, 1, 1, 2, 2, 3, 5}); }

  // A channels-first pool arrives as one of a single channel and a long batch.
  std::pair<Sliding, Index> pool_window(bool adaptive) {
    const Index channels = random.among({1, 1, 1, 3, 8, 16, 21, 64, 119});
    if (channels == 1 && !adaptive && random.one_in(2)) {
      return {Sliding(random, Sliding::kTiling, random.between(1, 3)), 1};
    }
    const Index images = channels == 1 && !random.one_in(4) ? random.between(17, 50) : batch();
    return {Sliding(random, adaptive ? Sliding::kAdaptive : Sliding::kPool, images), channels};
  }

  // Draws until the layer is quick enough for unoptimized and emulated builds.
  void any_conv() {
    const Index kinds[][3] = {{1, 40, 70}, {1, 4, 40},  {1, 40, 4}, {12, 4, 4}, {70, 1, 1},
                              {12, 1, 4},  {3, 20, 20}, {4, 40, 2}, {12, 8, 8}};
    const Index* most = kinds[random.between(0, std::size(kinds) - 1)];
    const Index groups = random.between(1, most[0]), inputs = random.between(1, most[1]);
    const Index outputs = random.one_in(4) ? min(inputs, most[2]) : random.between(1, most[2]);
    const Sliding window(random, random.one_in(2) ? Sliding::kAny : Sliding::kLayer, batch(),
                         mode());
    const Index pixels = window.batch * max(window.image_inputs(), window.image_outputs());
    if (problems * pixels * window.taps * groups * inputs * outputs > 4'000'000) return any_conv();
    conv(window, groups, inputs, outputs, random.one_in(2));
  }

  void winograd_conv() {
    const Index groups = random.among({1, 1, 1, 2}), inputs = random.between(16, 72 / groups);
    const Index outputs = random.between(16, 72 / groups), images = random.between(1, 2);
    const Sliding window(random, Sliding::kWinograd, images, mode());
    if (problems * std::ssize(window.links) * groups * inputs * outputs > 20'000'000)
      return winograd_conv();
    for (Check& check : conv(window, groups, inputs, outputs, true, /*structured=*/true))
      check.for_cpu_only = true, check.kernel = "winograd";
  }

  // Small arrays alone would seldom get some of these.
  void depthwise_conv() {
    const Sliding window(random, random.one_in(2) ? Sliding::kAny : Sliding::kLayer,
                         random.between(1, 2), mode());
    const Index groups = random.between(2, 19);
    const char* const last = random.one_in(2) ? "depthwise_rows" : "depthwise";
    if (problems * std::ssize(window.links) * groups > 1'000'000) return depthwise_conv();
    for (Check& check : conv(window, groups, 1, 1, false)) {
      const bool channels_first = check.attributes["channels_first"][0];
      check.for_cpu_only = true, check.kernel = channels_first ? "along_width" : last;
    }
  }

  // What CUDA has stencils for.
  void stencil_conv(Sliding::Kind kind) {
    const Sliding window(random, kind, random.between(1, 3));
    const Index groups = random.among({2, 4, 4, 8, 36});
    if (problems * std::ssize(window.links) * groups > 200'000) return stencil_conv(kind);
    for (Check& check : conv(window, groups, 1, 1, false)) check.for_cuda_only = true;
  }

  PaddingMode mode() { return PaddingMode(random.one_in(3) ? random.between(1, 4) : 0); }

  void hopping_conv() {
    const Sliding window(random, Sliding::kHops, random.between(1, 2));
    conv(window, 1, 4, random.between(1, 40), false);
  }

  // Returns the checks that it adds.
  std::span<Check> conv(Sliding window, Index groups, Index inputs, Index outputs, bool winograd,
                        bool structured = false) {
    const Index earlier = std::ssize(checks);
    const Index in = groups * inputs, out = groups * outputs;
    const auto weights = [&](Index count) {
      Sizes shape = window.attributes["window"];
      shape.insert(shape.begin(), count);
      shape.insert(shape.end(), {inputs, out});
      return shape;
    };
    Array x = random.integers(window.x(operand_problems(), in));
    Array dy = random.integers(window.y(operand_problems(), out));
    Array w = random.integers(weights(operand_problems()));
    if (structured) {
      const bool nothing_cancels = random.one_in(4);
      make_learned(w, random, nothing_cancels);
      for (Array* images : {&x, &dy}) make_uneven(*images, random, nothing_cancels);
    }
    // The CPU multiplies no zeros of padding in dw, nor in a strided, ungrouped dx.
    const bool is_strided = std::ranges::max(window.attributes["stride"]) > 1;
    const bool spoils = random.one_in(3);
    const bool spoils_weights = spoils && is_strided && groups == 1 && random.one_in(2);
    if (spoils) plant_infinity(spoils_weights ? w : random.one_in(2) ? x : dy, random);
    Array y(window.y(problems, out)), dx(window.x(problems, in)), dw(weights(problems));
    for_each_link(problems, window, out, [&](Index p, const auto& link, Index co) {
      const Index pixel = link.input * in + co / outputs * inputs, output = link.output * out + co;
      const Index weight = link.tap * inputs * out + co;
      const double error = dy.at(p, output), *xs = &x.at(p, pixel), *ws = &w.at(p, weight);
      double &sum = y.at(p, output), *dxs = &dx.at(p, pixel), *dws = &dw.at(p, weight);
      for (Index ci = 0; ci < inputs; ++ci) {
        sum += xs[ci] * ws[ci * out];
        dxs[ci] += error * ws[ci * out];
        dws[ci * out] += xs[ci] * error;
      }
    });
    Array dbias({problems, out});
    for (Index p = 0; p < problems; ++p) {
      for (Index i = 0; i < window.batch * window.image_outputs() * out; ++i) {
        dbias.at(p, i % out) += dy.at(p, i);
      }
    }
    const std::vector<Array> y_bias = maybe_bias(y), dx_bias = maybe_bias(dx);

    const bool channels_first = random.one_in(3),
               filters_first = random.one_in(4) != channels_first;
    for (Array* image : {&x, &dx, &y, &dy}) {
      if (channels_first) move_last_axis(*image, 2);
    }
    const bool mirrored = groups == 1 && !structured && random.one_in(4);
    for (Array* filters : {&w, &dw}) {
      if (mirrored) mirror(*filters, window.taps);
      if (filters_first) move_last_axis(*filters, 1), move_last_axis(*filters, 2);
    }
    auto& attributes = window.attributes;
    attributes["groups"] = {groups};
    attributes["channels_first"] = {channels_first};
    attributes["filters_first"] = {filters_first};
    attributes["winograd"] = {winograd};
    const auto with = [](std::vector<Array> operands, const std::vector<Array>& more) {
      operands.insert(operands.end(), more.begin(), more.end());
      return operands;
    };
    attributes["mirrored"] = {mirrored};
    attributes["padding_mode"] = {static_cast<Index>(window.mode)};
    const bool for_cpu = mirrored || spoils || window.mode != PaddingMode::kConstant;
    if (!spoils_weights) {
      checks.push_back({"conv_forward", with({x, w}, y_bias), {y}, attributes, for_cpu});
    }
    checks.push_back({"conv_input_grad", with({dy, w}, dx_bias), {dx}, attributes, for_cpu});
    checks.push_back({"conv_weight_grad", {x, dy}, {dw}, attributes, for_cpu});
    if (!for_cpu && dx_bias.empty()) {
      checks.push_back({"conv_backward", {dy, w, x}, {dx, dw}, attributes, false, {}, true});
      if (!y_bias.empty()) checks.back().results.push_back(dbias);
    }
    checks.push_back({"bias_grad", {dy}, {dbias}, {{"channels_first", {channels_first}}}});
    return std::span(checks).subspan(earlier);
  }

  // Adds a bias to `result` and returns it, or returns nothing.
  std::vector<Array> maybe_bias(Array& result) {
    if (random.one_in(2)) return {};
    const Index channels = result.shape.back(), size = result.values.size() / problems;
    Array bias = random.integers({operand_problems(), channels});
    for (Index p = 0; p < problems; ++p) {
      for (Index i = 0; i < size; ++i) result.at(p, i) += bias.at(p, i % channels);
    }
    return {bias};
  }

  void max_pools(bool adaptive) {
    const auto drawn = pool_window(adaptive);
    const Sliding& window = drawn.first;
    const Index channels = drawn.second;
    Array x = random.integers(window.x(operand_problems(), channels), -9, 9);
    Array dy = random.integers(window.y(operand_problems(), channels));
    Array y(window.y(problems, channels), -INFINITY), gathered(y.shape),
        dx(window.x(problems, channels));
    Array winners =
        typed({y.shape, -1}, adaptive || window.taps > 255 ? DType::kInt32 : DType::kUInt8);
    const auto code = [&](const auto& link) {
      return adaptive ? link.input % window.image_inputs() : link.tap;
    };
    for_each_link(problems, window, channels, [&](Index p, const auto& link, Index c) {
      const Index output = link.output * channels + c;
      if (x.at(p, link.input * channels + c) <= y.at(p, output)) return;
      gathered.at(p, output) = y.at(p, output) = x.at(p, link.input * channels + c);
      winners.at(p, output) = code(link);
    });
    for_each_link(problems, window, channels, [&](Index p, const auto& link, Index c) {
      const Index output = link.output * channels + c;
      if (winners.at(p, output) == code(link))
        dx.at(p, link.input * channels + c) += dy.at(p, output);
    });
    const std::string name = adaptive ? "adaptive_max_pool" : "max_pool";
    checks.push_back({name, {x}, {y}, window.attributes});
    checks.push_back({name, {x}, {y, winners}, window.attributes});
    if (adaptive) {
      for (Array* array : {&x, &dx})
        array->shape = {array->shape[0], window.batch, window.image_inputs(), channels};
      for (Array* array : {&dy, &gathered, &winners}) {
        array->shape = {array->shape[0], window.batch, window.image_outputs(), channels};
      }
    }
    checks.push_back(
        {adaptive ? "unpool" : "max_pool_scatter", {dy, winners}, {dx}, window.attributes});
    checks.push_back({adaptive ? "unpool_grad" : "max_pool_gather",
                      {x, winners},
                      {gathered},
                      window.attributes});
  }

  void avg_pools(bool adaptive) {
    auto drawn = pool_window(adaptive);
    Sliding& window = drawn.first;
    const Index channels = drawn.second;
    Array x = random.integers(window.x(operand_problems(), channels));
    Array y(window.y(problems, channels)), cells(y.shape), dx(window.x(problems, channels));
    for_each_link(problems, window, channels, [&](Index p, const auto& link, Index c) {
      y.at(p, link.output * channels + c) += x.at(p, link.input * channels + c);
      cells.at(p, link.output * channels + c) += 1;
    });
    // dy is a power of two times its divisor, where the half types hold that, so dx is exact.
    Array shares = random.integers(y.shape, -2, 2), dy(y.shape);
    for (size_t i = 0; i < y.values.size(); ++i) {
      y.values[i] /= std::max(cells.values[i], 1.0);
      if (cells.values[i] > 256) shares.values[i] = 0;
      dy.values[i] = shares.values[i] * cells.values[i];
    }
    for_each_link(problems, window, channels, [&](Index p, const auto& link, Index c) {
      dx.at(p, link.input * channels + c) += shares.at(p, link.output * channels + c);
    });
    window.attributes["count_include_pad"] = window.attributes["divisor"] = {0};
    const std::string name = adaptive ? "adaptive_avg_pool" : "avg_pool";
    checks.push_back({name, {x}, {y}, window.attributes});
    checks.push_back({name + "_grad", {dy}, {dx}, window.attributes});
  }

  void patches(bool channels_first) {
    Sliding window(random, Sliding::kAny, batch());
    const Index channels = random.among({1, 3, 8, 19}), columns = window.taps * channels;
    const auto laid_out = [&](Sizes shape) {
      if (channels_first) std::rotate(shape.begin() + 2, shape.end() - 1, shape.end());
      return shape;
    };
    const auto offset = [&](Index pixel, Index pixels, Index channel, Index count) {
      return channels_first ? (pixel / pixels * count + channel) * pixels + pixel % pixels
                            : pixel * count + channel;
    };
    Array x = random.integers(laid_out(window.x(operand_problems(), channels)));
    Array dcols = random.integers(laid_out(window.y(operand_problems(), columns)));
    Array cols(laid_out(window.y(problems, columns))), dx(laid_out(window.x(problems, channels)));
    for_each_link(problems, window, channels, [&](Index p, const auto& link, Index c) {
      const Index column = channels_first ? c * window.taps + link.tap : link.tap * channels + c;
      const Index input = offset(link.input, window.image_inputs(), c, channels);
      const Index output = offset(link.output, window.image_outputs(), column, columns);
      cols.at(p, output) = x.at(p, input);
      dx.at(p, input) += dcols.at(p, output);
    });
    window.attributes["channels_first"] = {channels_first};
    checks.push_back({"im2col", {x}, {cols}, window.attributes});
    checks.push_back({"col2im", {dcols}, {dx}, window.attributes});
  }

  void pad() {
    Sizes input{operand_problems()}, output{problems}, low, high;
    const Index rank = random.between(0, 5);
    for (Index i = 0; i < rank; ++i) {
      const bool padded = random.one_in(2);
      input.push_back(random.between(0, rank <= 2 ? 300 : 11));
      low.push_back(padded * random.between(-4, 4));
      high.push_back(max(padded * random.between(-4, 4), -input.back() - low.back()));
      output.push_back(input.back() + low.back() + high.back());
    }
    Array x = random.integers(input), value = random.integers({operand_problems()});
    Array y(output), dy = random.integers(output), dvalue({problems});
    for (Index i = 0, size = y.values.size() / problems; i < std::ssize(y.values); ++i) {
      Index rest = i, source = 0, step = 1;
      bool inside = true;
      for (Index axis = rank; axis > 0; step *= input[axis--]) {
        const Index at = take_coordinate(rest, output[axis]) - low[axis - 1];
        inside &= 0 <= at && at < input[axis];
        source += at * step;
      }
      y.values[i] = inside ? x.at(i / size, source) : value.at(i / size, 0);
      if (!inside) dvalue.values[i / size] += dy.values[i];
    }
    const std::map<std::string, Sizes> widths{{"padding_low", low}, {"padding_high", high}};
    checks.push_back({"pad", {x, value}, {y}, widths});
    checks.push_back({"pad_value_grad", {dy}, {dvalue}, widths});
    if (x.values.empty()) return;

    const auto mode = static_cast<PaddingMode>(random.between(1, 4));
    dy = random.integers(output), input[0] = problems;
    Array dx(input);
    for (Index i = 0, size = y.values.size() / problems; i < std::ssize(y.values); ++i) {
      Index rest = i, source = 0, step = 1;
      for (Index axis = rank; axis > 0; step *= input[axis--]) {
        source +=
            step * walk(mode, take_coordinate(rest, output[axis]) - low[axis - 1], input[axis]);
      }
      y.values[i] = x.at(i / size, source);
      dx.at(i / size, source) += dy.values[i];
    }
    auto attributes = widths;
    attributes["mode"] = {static_cast<Index>(mode)};
    checks.push_back({"pad_repeat", {x}, {y}, attributes});
    checks.push_back({"pad_repeat_grad", {dy}, {dx}, attributes});
  }
};

}  // namespace

std::vector<Check> random_checks(Index seed) {
  Drawer drawer{Random(seed)};
  const bool is_odd = seed % 2;
  drawer.any_conv();
  seed % 3 ? drawer.any_conv() : drawer.winograd_conv();
  drawer.depthwise_conv();
  drawer.max_pools(is_odd);
  drawer.avg_pools(is_odd);
  drawer.patches(is_odd);
  drawer.pad();
  if (seed % 4 == 1) drawer.hopping_conv();
  for (int i = 0; i < 4; ++i) drawer.checks.push_back(random_loop(drawer.random));
  for (int i = 0; i < 2; ++i) drawer.checks.push_back(random_chain(drawer.random));
  for (auto kind : {Sliding::kLine, Sliding::kLine, Sliding::kLayer}) drawer.stencil_conv(kind);
  drawer.checks.push_back(random_product_chain(drawer.random));
  drawer.checks.push_back(random_resize(drawer.random));
  return drawer.checks;
}

}  // namespace gradops::testing
