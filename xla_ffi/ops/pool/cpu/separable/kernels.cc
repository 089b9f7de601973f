// Pools and their gradients, one axis at a time: see plan.h.
#include "common/box.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/define_kernels.h"
#include "ops/pool/cpu/separable/plan.h"

namespace gradops::GRADOPS_ISA {

enum class Reduction { kSum, kMax, kMaxAndWinner };

// The code of a padding cell stays negative, whatever the steps add to it.
inline constexpr std::int32_t kPaddingCode = INT32_MIN / 2;

// A step may write where it reads, since it reads only ahead.
template <class T, Reduction kKind>
[[gnu::noinline]] void take_step(const SeparableStep step, T* values, LaneInt<T>* codes,
                                 Index length) {
  constexpr bool kHasCodes = kKind == Reduction::kMaxAndWinner;
  constexpr int kCount = kLanes<T>, kVectors = kHasCodes ? 3 : 4;
  for (Index i = 0; i < length; i += kVectors * kCount) {
    Vec<T> best[kVectors];
    Ints<T> winner[kVectors];
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index at = i + step.terms[0].offset + v * kCount;
      best[v] = load(values + at);
      if constexpr (kHasCodes) winner[v] = read_lanes<Ints<T>>(codes + at, kCount);
    }
    for (Index t = 1; t < step.count; ++t) {
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Index at = i + step.terms[t].offset + v * kCount;
        const Vec<T> value = load(values + at);
        if constexpr (kKind == Reduction::kSum) {
          best[v] += value;
        } else if constexpr (kHasCodes) {
          // Ties keep the first, unless that is padding; a NaN always takes over.
          const auto wins = (value > best[v]) | (value != value) | (winner[v] < 0);
          const auto code = static_cast<LaneInt<T>>(step.terms[t].code);
          best[v] = wins ? value : best[v];
          winner[v] = wins ? read_lanes<Ints<T>>(codes + at, kCount) + code : winner[v];
        } else {
          best[v] = value != value ? value : larger(value, best[v]);
        }
      }
    }
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(values + step.to + i + v * kCount, best[v]);
      if constexpr (kHasCodes) write_lanes(codes + step.to + i + v * kCount, winner[v], kCount);
    }
  }
}

// Some pixels of an array, and their places among a tile's cells. Steps count elements.
struct Lattice {
  Box box;
  Index first_element = 0, first_cell = 0;
  Index element_steps[kAxes], cell_steps[kAxes];
};

// Elements that are neighbours both in the array and among the cells.
struct CellRun {
  Index element, cell, count;
  Index place[kAxes];  // in the box; along the width, in elements of the tile's channels
};

template <class E>
class SeparableTile {
  using T = Sum<E>;
  using Code = LaneInt<E>;
  static constexpr Index kCount = kLanes<E>;

 public:
  SeparableTile(const SeparablePlan& plan, Index task, std::byte* scratch)
      : plan_(plan),
        call_(*plan.call),
        scratch_(scratch),
        values_(plan.values.in<T>(scratch)),
        codes_(plan.codes.in<Code>(scratch)) {
    const Index all = call_.geometry.channels;
    const Range channels =
        piece(take_coordinate(task, plan.channel_blocks), plan.channel_block, all);
    channels_ = length_ = channels.size();
    sources_.first_element = results_.first_element = channels.begin;
    Index source_step = all, result_step = all;
    for (int i = kWidth; i >= 0; --i) {
      const SeparableAxis& axis = plan.axes[i];
      const Range own = piece(take_coordinate(task, axis.tiles), axis.tile, axis.results);
      const Index origin = own.begin * axis.result_step + axis.origin;
      const Index cells = axis.cells - (axis.tile - own.size()) * axis.result_step;
      const Index end = ceil_div(origin + cells - axis.first_result, axis.source_step);
      const Index begin = max(0, ceil_div(origin, axis.source_step));
      const auto place = [&](Lattice& lattice, Range range, Index step, Index cell, Index spacing) {
        lattice.box.axes[i] = range;
        lattice.first_element += range.begin * step, lattice.element_steps[i] = step;
        lattice.first_cell += cell * axis.pitch, lattice.cell_steps[i] = spacing * axis.pitch;
      };
      place(sources_, {begin, max(begin, min(end, axis.source_end))}, source_step,
            begin * axis.source_step - origin, axis.source_step);
      place(results_, own, result_step, axis.first_result, axis.result_step);
      source_step *= axis.sources, result_step *= axis.results;
      length_ += (cells - 1) * axis.pitch;
    }
    source_ = call_.source.of<E>(task), result_ = call_.result.of<E>(task), problem_ = task;
  }

  void run() {
    const bool is_max = call_.pass == PoolPass::kMax;
    // The steps read a few vectors past the end.
    const Index filled = length_ + 4 * kCount;
    const bool has_gaps = is_backward(call_.pass) || sources_.box.size() * channels_ < length_;
    const Index first = has_gaps ? 0 : length_;
    fill_with(values_ + first, filled - first, is_max ? T(-__builtin_inff()) : T(0));
    if (call_.pass == PoolPass::kScatterWinners) {
      with_winners([&](const auto* winners) { scatter(winners); });
      return write_gradient();
    }
    if (call_.pass == PoolPass::kAverageGrad) {
      divide(sources_, [&](const CellRun& run, Index i, Vec<T> divisors) {
        const Index count = run.count - i;
        store(values_ + run.cell + i, load(source_ + run.element + i, count) / divisors, count);
      });
      take_steps<Reduction::kSum>();
      return write_gradient();
    }
    for_each_run(sources_, [&](const CellRun& run) {
      convert(values_ + run.cell, source_ + run.element, run.count);
    });
    if (call_.pass == PoolPass::kGatherWinners) {
      with_winners([&](const auto* winners) { gather(winners); });
    } else if (!is_max) {
      take_steps<Reduction::kSum>();
      divide(results_, [&](const CellRun& run, Index i, Vec<T> divisors) {
        store(result_ + run.element + i, load(values_ + run.cell + i) / divisors, run.count - i);
      });
    } else if (call_.winner_bytes == 0) {
      take_steps<Reduction::kMax>();
      write(results_);
    } else {
      fill_bits<Code>(codes_, kPaddingCode, filled);
      for_each_run(sources_,
                   [&](const CellRun& run) { fill_bits<Code>(codes_ + run.cell, 0, run.count); });
      take_steps<Reduction::kMaxAndWinner>();
      write(results_);
      with_winners([&](auto* winners) { write_winners(winners); });
    }
  }

 private:
  template <class Visit>
  GRADOPS_INLINE void for_each_run(const Lattice& lattice, Visit visit) const {
    const auto& [box, first_element, first_cell, elements, cells] = lattice;
    if (box.size() == 0) return;
    const Index width = box.axes[kWidth].size(), channels = channels_;
    const bool is_flat = elements[kWidth] == channels && cells[kWidth] == channels;
    const Index runs = is_flat ? 1 : width, count = is_flat ? width * channels : channels;
    for (Index n = 0; n < box.axes[0].size(); ++n) {
      for (Index d = 0; d < box.axes[1].size(); ++d) {
        for (Index h = 0; h < box.axes[2].size(); ++h) {
          CellRun run{first_element + n * elements[0] + d * elements[1] + h * elements[2],
                      first_cell + n * cells[0] + d * cells[1] + h * cells[2],
                      count,
                      {n, d, h, 0}};
          for (Index i = 0; i < runs; ++i) {
            visit(run);
            run.element += elements[kWidth], run.cell += cells[kWidth];
            run.place[kWidth] += channels;
          }
        }
      }
    }
  }

  template <Reduction kKind>
  void take_steps() {
    Index length = length_;
    for (const SeparableStep& step : plan_.steps) {
      take_step<T, kKind>(step, values_, codes_, length -= step.reach);
    }
  }

  // Calls visit(run, element of it, divisors) for each vector of these outputs.
  template <class Visit>
  GRADOPS_INLINE void divide(const Lattice& outputs, Visit visit) const {
    const T* factors[kAxes];
    for (int i = 0; i < kAxes; ++i) factors[i] = list_factors(i, outputs.box.axes[i]);
    for_each_run(outputs, [&](const CellRun& run) {
      const T outer =
          factors[0][run.place[0]] * factors[1][run.place[1]] * factors[2][run.place[2]];
      for (Index i = 0; i < run.count; i += kCount) {
        visit(run, i, load(factors[kWidth] + run.place[kWidth] + i) * outer);
      }
    });
  }

  // One axis's factors of the divisors. Along the width, there is one for each channel.
  const T* list_factors(int index, Range outputs) const {
    const Axis& axis = call_.geometry.window.axes[index];
    const Index per_output = index == kWidth ? channels_ : 1;
    T* const factors = plan_.divisors[index].in<T>(scratch_);
    const double usual = call_.divisor == 0 ? axis.window : index == 0 ? call_.divisor : 1;
    fill_with(factors, outputs.size() * per_output + kCount, static_cast<T>(usual));
    const auto count = [&](Index output) {
      const Index start = output * axis.stride - axis.low;
      if (start >= 0 && start + axis.extent() <= axis.input + min(axis.high, 0)) return false;
      fill_with(factors + (output - outputs.begin) * per_output, per_output,
                static_cast<T>(counted_cells(axis, output, call_.count_padding)));
      return true;
    };
    // Only the windows at either end can reach padding.
    while (call_.divisor == 0 && outputs.size() > 0 && count(outputs.end - 1)) --outputs.end;
    for (Index i = outputs.begin; call_.divisor == 0 && i < outputs.end && count(i);) ++i;
    return factors;
  }

  template <class Visit>
  GRADOPS_INLINE void with_winners(Visit visit) const {
    call_.winner_bytes == 1 ? visit(call_.winners.of<std::uint8_t>(problem_))
                            : visit(call_.winners.of<std::int32_t>(problem_));
  }

  template <class Winner>
  void write_winners(Winner* winners) const {
    for_each_run(results_, [&](const CellRun& run) {
      for (Index i = 0; i < run.count; i += kCount) {
        const Ints<E> codes =
            larger(read_lanes<Ints<E>>(codes_ + run.cell + i, kCount), Ints<E>{} - 1);
        write_lanes(winners + run.element + i, resize_lanes<Lanes<Winner, kCount>>(codes),
                    run.count - i);
      }
    });
  }

  // Calls visit(element, its winner's cell or null) for these outputs, in row-major order.
  template <class Winner, class Visit>
  GRADOPS_INLINE void for_each_winner(const Lattice& outputs, const Winner* winners,
                                      Visit visit) const {
    const List<Index> offsets = plan_.tap_offsets;
    for_each_run(outputs, [&](const CellRun run) {
      T* const cells = values_ + run.cell;
      for (Index i = 0; i < run.count; ++i) {
        const Index code = static_cast<std::uint32_t>(winners[run.element + i]);
        visit(run.element + i, code < offsets.size ? cells + i + offsets[code] : nullptr);
      }
    });
  }

  template <class Winner>
  void scatter(const Winner* winners) const {
    for_each_winner(sources_, winners, [source = source_](Index element, T* cell) {
      if (cell) *cell += load_one(source + element);
    });
  }

  template <class Winner>
  void gather(const Winner* winners) const {
    for_each_winner(results_, winners, [result = result_](Index element, T* cell) {
      store_one(result + element, cell ? *cell : 0);
    });
  }

  void write(const Lattice& results) const {
    for_each_run(results, [&](const CellRun& run) {
      convert(result_ + run.element, values_ + run.cell, run.count);
    });
  }

  void write_gradient() const {
    Lattice readable = results_;
    for (int i = 0; i < kAxes; ++i) {
      Range& range = readable.box.axes[i];
      range.end = clamp(plan_.axes[i].result_end, range.begin, range.end);
    }
    if (readable.box.size() < results_.box.size()) {
      for_each_run(results_, [&](const CellRun& run) { zero(result_ + run.element, run.count); });
    }
    write(readable);
  }

  const SeparablePlan& plan_;
  const PoolCall& call_;
  std::byte* const scratch_;
  T* const values_;
  Code* const codes_;
  const E* source_;
  E* result_;
  Index problem_, channels_;
  Index length_;  // from the first cell's first element to the last one's last
  Lattice sources_, results_;
};

template <class E>
void run_separable_tile(const SeparablePlan& plan, Index task, std::byte* scratch) {
  SeparableTile<E>(plan, task, scratch).run();
}

template <class E>
constexpr SeparableKernels kSeparableKernels = {run_separable_tile<E>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(SeparableKernels, kSeparableKernels)
