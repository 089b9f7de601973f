#include "ops/pool/cpu/transposed_tiles.h"

namespace gradops {
namespace {

// Moves a box of some planes of an array to channels-last scratch, and back.
struct TransposedBox {
  TransposeKernel transpose;
  Index bytes;    // of an element
  Extents sizes;  // of a plane
  Box box;
  Range planes;

  void read(const void* array, std::byte* tile) const {
    for_each_run([&](Index in_array, Index in_tile, Index count) {
      transpose(tile + in_tile, planes.size(), advance(array, in_array), volume(sizes),
                planes.size(), count);
    });
  }

  void write(void* array, const std::byte* tile) const {
    for_each_run([&](Index in_array, Index in_tile, Index count) {
      transpose(advance(array, in_array), volume(sizes), tile + in_tile, planes.size(), count,
                planes.size());
    });
  }

 private:
  // Calls visit(byte in the array, byte in scratch, pixels) for each contiguous part of the box.
  template <class Visit>
  void for_each_run(Visit visit) const {
    if (box.size() == 0) return;
    int inner = kWidth;
    Index count = box.axes[inner].size();
    while (inner > 0 && box.axes[inner].size() == sizes[inner]) count *= box.axes[--inner].size();
    for (Index run = 0; run * count < box.size(); ++run) {
      Index pixel = 0, rest = run, step = 1;
      for (int i = kWidth; i >= 0; step *= sizes[i--]) {
        pixel += step *
                 (box.axes[i].begin + (i < inner ? take_coordinate(rest, box.axes[i].size()) : 0));
      }
      visit((planes.begin * volume(sizes) + pixel) * bytes, run * count * planes.size() * bytes,
            count);
    }
  }
};

}  // namespace

TransposedTiles::TransposedTiles(const PoolTiling& tiling, ScratchLayout& layout)
    : tiling_(tiling), reducer_(tiling, layout) {
  Extents sources;
  for (int i = 0; i < kAxes; ++i) {
    sources[i] = tiling.backward ? tiling.spans[i]->most_outputs_near(tiling.tile[i])
                                 : tiling.spans[i]->most_inputs_near(tiling.tile[i]);
  }
  const Index bytes = element_bytes(tiling.machine.element) * tiling.channel_block;
  source_tile_ = layout.add(volume(sources) * bytes);
  result_tile_ = layout.add(volume(tiling.tile) * bytes);
  winners_tile_ = layout.add(volume(tiling.backward ? sources : tiling.tile) *
                             tiling.channel_block * tiling.call.winner_bytes);
}

void TransposedTiles::run(const PoolTask& task, std::byte* scratch) const {
  const auto& [problem, box, channels] = task;
  const PoolCall& call = tiling_.call;
  const PoolKernels& kernels = tiling_.machine.kernels<PoolKernels>();
  Box near;
  for (int i = 0; i < kAxes; ++i) {
    near.axes[i] = tiling_.backward ? tiling_.spans[i]->outputs_near(box.axes[i])
                                    : tiling_.spans[i]->inputs_near(box.axes[i]);
  }
  const Index bytes = element_bytes(tiling_.machine.element), winner_bytes = call.winner_bytes;
  const TransposeKernel transpose = kernels.transpose;
  const TransposedBox source{transpose, bytes, tiling_.sources, near, channels};
  const TransposedBox result{transpose, bytes, tiling_.results, box, channels};
  TransposedBox winners = tiling_.backward ? source : result;
  winners.transpose = winner_bytes == 1 ? kernels.transpose_bytes : kernels.transpose_ints;
  winners.bytes = winner_bytes;
  void* const winner_planes = call.winners.of(problem, winner_bytes);
  std::byte* const source_tile = source_tile_.in<std::byte>(scratch);
  std::byte* const result_tile = result_tile_.in<std::byte>(scratch);
  std::byte* const winners_tile = winners_tile_.in<std::byte>(scratch);

  source.read(call.source.of(problem, bytes), source_tile);
  if (winner_bytes > 0 && call.pass != PoolPass::kMax) winners.read(winner_planes, winners_tile);
  const Strides strides{strides_of(sizes_of(near), channels.size()),
                        strides_of(sizes_of(box), channels.size())};
  // Spans count from the start of the whole source.
  const Index origin = -offset_of(near, strides.source);
  reducer_.reduce(box,
                  {.source = source_tile + origin * bytes,
                   .result = result_tile,
                   .winners = winners_tile + (tiling_.backward ? origin * winner_bytes : 0),
                   .winner_bytes = winner_bytes,
                   .channels = channels.size(),
                   .axes = {}},
                  strides, scratch);
  result.write(call.result.of(problem, bytes), result_tile);
  if (winner_bytes > 0 && call.pass == PoolPass::kMax) winners.write(winner_planes, winners_tile);
}

}  // namespace gradops
