// Unpooling and its transpose. An index out of range is ignored.
//
// Equal indices add up, and must do so in a fixed order, so each result gathers: a warp owns a
// few pixels of 32 channels, and scans the pooled pixels for them. A first pass notes the range of
// the indices in each segment of those, so that the scan skips the segments that point elsewhere.
#include "cuda/indexing.h"
#include "cuda/launch.h"
#include "cuda/pack.h"
#include "cuda/warp.h"
#include "ops/unpool/cuda/plan.h"

namespace gradops::cuda {
namespace {

constexpr int kWarps = 4;
constexpr std::int32_t kNoIndex = 0x7fffffff;

// A "column" is 32 channels of one image, one for each lane.
struct Columns {
  Divider<Index> channel_blocks, batch;
  Index count, channels, pooled_pixels, spread_pixels;
  Index segments, segment_pixels;
  Input<std::int32_t, Index> indices;
  std::int32_t* ranges;  // (columns, segments, least and greatest index)

  struct Lane {
    Index channel, image, problem, first;  // first: the offset of its first pooled pixel
  };

  GRADOPS_DEVICE Lane lane(Index column) const {
    const Index channel = channel_blocks.take(column) * kWarp + thread_index() % kWarp,
                image = column;
    const Index example = batch.take(column);
    return {channel, image, column, example * pooled_pixels * channels + channel};
  }

  // Calls visit(offset, index) for the lane's pixels in these segments, in order.
  template <class Visit>
  GRADOPS_DEVICE void scan(const Lane& lane, Index first_segment, Index last_segment,
                           Visit visit) const {
    const Index end = smaller((last_segment + 1) * segment_pixels, pooled_pixels);
    for (Index pixel = first_segment * segment_pixels; lane.channel < channels && pixel < end;
         ++pixel) {
      const Index offset = lane.first + pixel * channels;
      visit(offset, read<1>(indices.of(lane.problem) + offset)[0]);
    }
  }
};

GRADOPS_DEVICE Pack<std::int32_t, 2> range_across_warp(std::int32_t least, std::int32_t greatest) {
  return {across_warp(least, [](auto a, auto b) { return smaller(a, b); }),
          across_warp(greatest, [](auto a, auto b) { return larger(a, b); })};
}

struct NoteRanges {
  static constexpr int kThreads = kWarps * kWarp;
  Columns columns;
  Divider<Index> segments;

  GRADOPS_DEVICE void operator()(Index block) const {
    const Index warp = block * kWarps + thread_index() / kWarp;
    Index column = warp;
    const Index segment = segments.take(column);
    if (column >= columns.count) return;
    std::int32_t least = kNoIndex, greatest = -1;
    columns.scan(columns.lane(column), segment, segment, [&](Index, std::int32_t index) {
      if (!within<Index>(index, columns.spread_pixels)) return;
      least = smaller(least, index);
      greatest = larger(greatest, index);
    });
    const Pack<std::int32_t, 2> range = range_across_warp(least, greatest);
    if (thread_index() % kWarp == 0) write(columns.ranges + 2 * warp, range);
  }
};

template <class E>
struct Unpool {
  static constexpr int kThreads = kWarps * kWarp, kPixels = 32;
  // Each thread has sums of its own, in memory only because their index is not known.
  struct Shared {
    Sum<E> sums[kPixels][kThreads];
  };

  Columns columns;
  Divider<Index> chunks;
  Input<E, Index> y;
  E* result;

  GRADOPS_DEVICE void operator()(Index block, Shared& shared) const {
    const int thread = thread_index();
    Index column = block * kWarps + thread / kWarp;
    const Index first = chunks.take(column) * kPixels;
    const Index count = smaller<Index>(kPixels, columns.spread_pixels - first);
    if (column >= columns.count) return;
    const Pack<std::int32_t, 2> segments = segments_pointing_into(column, first, count);
    const Columns::Lane lane = columns.lane(column);
    if (lane.channel >= columns.channels) return;

    for (int i = 0; i < kPixels; ++i) shared.sums[i][thread] = 0;
    if (segments[0] <= segments[1]) {
      columns.scan(lane, segments[0], segments[1], [&](Index offset, std::int32_t index) {
        if (within(index - first, count))
          shared.sums[index - first][thread] += load<1>(y.of(lane.problem) + offset)[0];
      });
    }
    E* const to =
        result + ((lane.image * columns.spread_pixels + first) * columns.channels + lane.channel);
    for (int i = 0; i < count; ++i)
      store(to + i * columns.channels, Pack<Sum<E>, 1>{shared.sums[i][thread]});
  }

  GRADOPS_DEVICE Pack<std::int32_t, 2> segments_pointing_into(Index column, Index first,
                                                              Index count) const {
    if (columns.segments == 1) return {0, 0};
    std::int32_t least = kNoIndex, greatest = -1;
    for (int segment = thread_index() % kWarp; segment < columns.segments; segment += kWarp) {
      const auto range = read<2>(columns.ranges + 2 * (column * columns.segments + segment));
      if (range[0] >= first + count || range[1] < first) continue;
      least = smaller(least, segment);
      greatest = segment;
    }
    return range_across_warp(least, greatest);
  }
};

template <class B, class I, int V>
struct UnpoolGrad {
  Divider<I> packs, pooled_pixels, batch;
  I spread_pixels, problem_results;
  Input<B, I> spread;
  Input<std::int32_t, I> indices;
  B* result;

  GRADOPS_DEVICE void operator()(const I item) const {
    I rest = item;
    const I channel = packs.take(rest) * V;
    pooled_pixels.take(rest);
    const I image = batch.take(rest) * spread_pixels, problem = rest;
    const auto places = read<V>(indices.of(problem) + (item * V - problem * problem_results));
    Pack<B, V> picked{};
    GRADOPS_UNROLL
    for (int i = 0; i < V; ++i) {
      if (!within<I>(places[i], spread_pixels)) continue;
      picked[i] =
          read<1>(spread.of(problem) + ((image + places[i]) * packs.divisor * V + channel + i))[0];
    }
    write(result + item * V, picked);
  }
};

void launch_gather(const UnpoolCall& call, const Device& device) {
  const Index results = call.batch * call.pooled_pixels * call.channels;
  const Demands demands{1.0 * call.problems * call.batch * call.channels *
                            max(call.pooled_pixels, call.spread_pixels),
                        {call.channels},
                        {call.indices.data, call.result.data}};
  with_element_bits(device.element, [&]<class B>() {
    with_index_and_pack<B>(demands, [&]<class I, int V>() {
      const UnpoolGrad<B, I, V> work{
          call.channels / V, call.pooled_pixels, call.batch,   I(call.spread_pixels),
          I(results),        call.source,        call.indices, static_cast<B*>(call.result.data)};
      launch_each<I>(device, work, call.problems * results / V);
    });
  });
}

}  // namespace

void launch_unpool(const UnpoolCall& call, Index segments, const Device& device) {
  if (call.backward) return launch_gather(call, device);
  const Index channel_blocks = ceil_div(call.channels, kWarp);
  const Columns columns{channel_blocks,
                        call.batch,
                        call.problems * call.batch * channel_blocks,
                        call.channels,
                        call.pooled_pixels,
                        call.spread_pixels,
                        segments,
                        ceil_div(call.pooled_pixels, segments),
                        call.indices,
                        static_cast<std::int32_t*>(device.workspace)};
  if (segments > 1)
    launch(device, NoteRanges{columns, segments}, ceil_div(columns.count * segments, kWarps));
  with_element(device.element, [&]<class E>() {
    const Index chunks = ceil_div(call.spread_pixels, Unpool<E>::kPixels);
    launch(device, Unpool<E>{columns, chunks, call.source, static_cast<E*>(call.result.data)},
           ceil_div(columns.count * chunks, kWarps));
  });
}

}  // namespace gradops::cuda
