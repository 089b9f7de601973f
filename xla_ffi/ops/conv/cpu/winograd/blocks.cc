#include "ops/conv/cpu/winograd/blocks.h"

#include <cmath>

#include "ops/conv/cpu/planning.h"

namespace gradops {
namespace {

// In multiply-adds, for one vector of one point: to transform it, with its trip from memory; and to
// read it from another thread's cache. To put it there costs twice that.
constexpr double kTransform = 2 * kWinogradPointWork, kPassOn = 7;
// To start one more round of tasks.
constexpr double kRound = 20'000;
// What the threads' caches can hold between them.
constexpr Index kSharedBytesPerThread = 512 * kKiB;

double read_cost(bool is_shared) { return is_shared ? kPassOn : kTransform; }

// A product only one vector wide waits for its loads.
double product_cost(Index vectors) { return vectors == 1 ? 1.3 : vectors; }

class BlockSearch {
 public:
  BlockSearch(WinogradPlan& plan, Index problems, const Machine& machine)
      : plan_(plan), problems_(problems), machine_(machine) {}

  bool can_share(Index values) const {
    const Index bytes = machine_.bytes_of_sums(plan_.groups * plan_.points * values);
    return problems_ == 1 && bytes <= machine_.threads * kSharedBytesPerThread;
  }

  // For one point of one group: the work of a task, and the vectors that are transformed ahead.
  bool is_best(Index tasks, double task, double shared_vectors) {
    // Threads start at different times and run at different speeds, which favours shorter tasks.
    const double turns = ceil_div(problems_ * plan_.groups * tasks, machine_.threads) + 0.3;
    const double ahead =
        plan_.groups * shared_vectors * (kTransform + 2 * kPassOn) / machine_.threads;
    const double time = plan_.points * (turns * task + ahead) + (ahead > 0 ? kRound : 0);
    const bool wins = time < least_;
    if (wins) least_ = time;
    return wins;
  }

 private:
  const WinogradPlan& plan_;
  const Index problems_;
  const Machine& machine_;
  double least_ = INFINITY;
};

// Calls visit with `block`, and with its halves down to `least`.
void for_each_size(Index block, Index total, Index least, Index lanes, auto visit) {
  for (visit(block); block > least;) visit(block = halved(block, total, lanes));
}

}  // namespace

Index even_block(Index total, Index most, Index unit) {
  return even_piece(ceil_div(total, unit), most / unit) * unit;
}

void count_blocks(WinogradPlan& plan) {
  plan.tile_blocks = ceil_div(plan.tiles, plan.tile_block);
  plan.depth_blocks = ceil_div(plan.depth, plan.depth_block);
  plan.column_blocks = ceil_div(plan.columns, plan.column_block);
}

void spread_over_threads(WinogradPlan& plan, Index problems, const Machine& machine) {
  count_blocks(plan);
  if (problems * plan.groups * plan.tile_blocks * plan.column_blocks >= machine.wanted_tasks())
    return;
  const WinogradPlan alone = plan;
  BlockSearch search(plan, problems, machine);
  const double depth = plan.depth, sources = machine.vectors(plan.depth);
  const double weights = depth * machine.vectors(plan.columns);
  const bool can_pack = alone.packs_weights || search.can_share(plan.depth * plan.columns);
  const bool can_share = search.can_share(plan.tiles * plan.depth);
  for_each_size(
      alone.column_block, plan.columns, machine.lanes(), machine.lanes(), [&](Index width) {
        const Index vectors = machine.vectors(width);
        // A product takes an even number of rows, from 4 on.
        for (Index tiles = alone.tile_block; tiles >= min(4, alone.tile_block); tiles -= 2) {
          const Index tasks = ceil_div(plan.tiles, tiles) * ceil_div(plan.columns, width);
          for (int packs = alone.packs_weights; packs <= can_pack; ++packs) {
            for (int shares = 0; shares <= can_share; ++shares) {
              const double task = tiles * (depth * product_cost(vectors) + vectors * kTransform +
                                           sources * read_cost(shares)) +
                                  depth * vectors * read_cost(packs);
              if (!search.is_best(tasks, task, packs * weights + shares * plan.tiles * sources))
                continue;
              plan.tile_block = tiles, plan.column_block = width;
              plan.packs_weights = packs, plan.shares_points = shares;
            }
          }
        }
      });
  count_blocks(plan);
}

void spread_grad_over_threads(WinogradPlan& plan, Index problems, const Machine& machine) {
  const Index slices = plan.slices.count, lanes = machine.lanes();
  if (problems * slices * plan.groups * plan.depth_blocks * plan.column_blocks >=
      machine.wanted_tasks())
    return;
  const WinogradPlan alone = plan;
  BlockSearch search(plan, problems, machine);
  const double tiles = 1.0 * ceil_div(plan.tile_blocks, slices) * plan.tile_block;
  const double all = plan.tiles * (machine.vectors(plan.depth) + machine.vectors(plan.columns));
  const bool can_share = search.can_share(plan.tiles * (plan.depth + plan.columns));
  for_each_size(alone.column_block, plan.columns, lanes, lanes, [&](Index width) {
    for_each_size(alone.depth_block, plan.depth, kLeastWinogradGradRows, lanes, [&](Index rows) {
      const Index tasks = slices * ceil_div(plan.depth, rows) * ceil_div(plan.columns, width);
      const Index vectors = machine.vectors(width), read = machine.vectors(rows) + vectors;
      for (int shares = 0; shares <= (can_share && rows >= lanes); ++shares) {
        const double task = tiles * (rows * product_cost(vectors) + read * read_cost(shares)) +
                            rows * vectors * kTransform;
        if (!search.is_best(tasks, task, shares * all)) continue;
        plan.depth_block = rows, plan.column_block = width, plan.shares_points = shares;
      }
    });
  });
  count_blocks(plan);
}

}  // namespace gradops
