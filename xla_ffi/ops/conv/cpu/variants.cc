#include "ops/conv/cpu/variants.h"

#include <atomic>

#include "common/check.h"
#include "ops/conv/cpu/dense/planner.h"
#include "ops/conv/cpu/depthwise/planner.h"
#include "ops/conv/cpu/planar/planner.h"
#include "ops/conv/cpu/scatter/planner.h"
#include "ops/conv/cpu/spatial/planner.h"
#include "ops/conv/cpu/winograd/planner.h"

namespace gradops {
namespace {

bool always(const Layer&) { return true; }
bool is_empty(const Layer& layer) { return layer.geometry.has_no_products(); }
bool is_grouped(const Layer& layer) { return layer.geometry.groups > 1; }
bool has_one_input_per_group(const Layer& layer) {
  return is_grouped(layer) && layer.geometry.group_inputs == 1;
}
bool is_plain_depthwise(const Layer& layer) {
  return has_one_input_per_group(layer) && layer.geometry.group_outputs == 1;
}
// Whether the dense kernel, with one group in its lanes, would leave too many empty.
bool has_narrow_groups(const Layer& layer) {
  if (!is_grouped(layer)) return false;
  return layer.geometry.group_inputs == 1 || holds_square_groups(layer) ||
         2 * group_results(layer.geometry, layer.pass) <= layer.machine.lanes();
}
bool has_few_channels(const Layer& layer) { return layer.geometry.group_inputs <= 4; }

// Only the dense kernel takes terms in pairs, which repays it once a group fills a vector.
bool takes_single_terms(const Layer& layer) { return dense_gemm(layer).terms_per_step == 1; }

// Most released names describe the layer, whichever variant serves it.
const char* name_by_shape(const Layer& layer) {
  if (has_one_input_per_group(layer)) return "depthwise";
  if (has_narrow_groups(layer)) return "narrow_groups";
  if (layer.geometry.window.taps() == 1) return "pointwise";
  return has_few_channels(layer) ? "few_channels" : "dense";
}

template <SourceAccess kAccess>
constexpr Variant depthwise(const char* name, bool (*can_serve)(const Layer&),
                            bool (*wins)(const Layer&) = always) {
  return {name,
          can_serve,
          wins,
          [](const Layer& layer) { return plan_depthwise(layer, kAccess); },
          [](const Layer& layer) { return plan_depthwise_grad(layer, kAccess); },
          name_by_shape};
}

// A layer gets the first that can serve it and wins.
constexpr Variant kVariants[] = {
    {"empty", is_empty, always, plan_empty, plan_empty_grad, [](const Layer&) { return "empty"; }},
    {.name = "depthwise_planar",
     .can_serve = [](const Layer& layer) { return is_grouped(layer) && can_use_planes(layer); },
     .wins = planar_wins,
     .plan = plan_planar,
     .plan_weight_grad = plan_planar_grad,
     .released_name = name_by_shape,
     .has_width_in_lanes = true},
    // Too few channels to fill a vector: stencils, and filters of signals and images.
    {.name = "spatial",
     .can_serve = [](const Layer& layer) { return !layer.geometry.mirrored; },
     .wins = spatial_wins,
     .plan = plan_spatial,
     .plan_weight_grad = plan_spatial_grad,
     .released_name = name_by_shape,
     .has_width_in_lanes = true},
    // A channel with a vector of filters or more, as in lax's patches, is a dense layer of its own.
    {"channel_filters", has_one_input_per_group,
     [](const Layer& layer) {
       return layer.geometry.group_outputs >= layer.machine.lanes() &&
              layer.pass != ConvPass::kInputGrad;
     },
     plan_dense, plan_dense_grad, name_by_shape},
    depthwise<SourceAccess::kStreamed>(
        "depthwise_streamed",
        [](const Layer& layer) {
          return is_plain_depthwise(layer) && !layer.geometry.flags.channels_first;
        },
        is_memory_bound),
    depthwise<SourceAccess::kStaged>("depthwise_staged", is_plain_depthwise),
    depthwise<SourceAccess::kStaged>("grouped_rotated",
                                     [](const Layer& layer) {
                                       return is_grouped(layer) && holds_square_groups(layer) &&
                                              layer.geometry.group_inputs > 1 &&
                                              layer.geometry.group_inputs < layer.machine.lanes();
                                     }),
    depthwise<SourceAccess::kBroadcast>(
        "grouped_broadcast",
        [](const Layer& layer) {
          return is_grouped(layer) && holds_square_groups(layer) &&
                 layer.geometry.group_inputs == layer.machine.lanes();
        },
        takes_single_terms),
    depthwise<SourceAccess::kPermuted>("grouped_permuted", is_grouped, permuting_wins),
    {"winograd", can_use_winograd, winograd_wins, plan_winograd, plan_winograd_grad,
     [](const Layer&) { return "winograd"; }, run_guarded_winograd, run_guarded_winograd_grad},
    {"scatter", can_scatter, scatter_wins, plan_scatter, nullptr,
     [](const Layer& layer) { return has_few_channels(layer) ? "few_channels" : "scatter"; }},
    // It adapts: 1x1 layers become one long row, read in place, and few channels' taps merge.
    {"dense", always, always, plan_dense, plan_dense_grad, name_by_shape},
};

std::atomic<const Variant*> forced{nullptr};

const Variant* forced_for(const Layer& layer) {
  const Variant* const variant = forced.load(std::memory_order_relaxed);
  return variant && !is_empty(layer) && variant->can_serve(layer) ? variant : nullptr;
}

}  // namespace

const Variant& choose_variant(const Layer& layer) {
  const Variant* variant = forced_for(layer);
  if (variant) return *variant;
  for (variant = kVariants; !variant->can_serve(layer) || !variant->wins(layer);) ++variant;
  return *variant;
}

std::optional<ConvGeometry> faster_mirror_image(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  if (pass == ConvPass::kInputGrad || is_grouped(layer) || is_empty(layer) || geometry.mirrored)
    return {};
  if (2 * geometry.group_outputs > machine.lanes() ||
      geometry.group_inputs <= geometry.group_outputs)
    return {};
  if (geometry.window.repeats_cells() || forced_for(layer) || spatial_wins(layer)) return {};
  ConvGeometry mirror = geometry;
  mirror.mirrored = true;
  std::swap(mirror.group_inputs, mirror.group_outputs);
  for (Axis& axis : mirror.window.axes) {
    if (axis.stride > 1 || axis.low < 0 || axis.high < 0) return {};
    std::swap(axis.input, axis.output);
    axis.low = axis.extent() - 1 - axis.low;
    axis.high = axis.extent() - 1 - axis.high;
  }
  const Layer gradient{mirror, ConvPass::kInputGrad, machine};
  const bool wins = pass == ConvPass::kForward
                        ? can_scatter(gradient) && scatter_wins(gradient)
                        : mirror.window.output_pixels() <= 2 * mirror.window.input_pixels();
  return wins ? std::optional(mirror) : std::nullopt;
}

void force_conv_variant(const std::optional<std::string>& name) {
  const Variant* found = nullptr;
  for (const Variant& variant : kVariants) {
    if (variant.name == name) found = &variant;
  }
  require(found || !name, "unknown variant '", name.value_or(""), "'");
  forced.store(found);
}

std::vector<std::string> conv_variant_names() {
  std::vector<std::string> names;
  for (const Variant& variant : kVariants) names.push_back(variant.name);
  return names;
}

}  // namespace gradops
