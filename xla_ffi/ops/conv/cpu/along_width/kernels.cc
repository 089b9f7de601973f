// Convolutions with neighbours along the width in the lanes: those with too few channels to fill a
// vector, and channels-first depthwise ones. Each channel of a tile is staged as a plane, so that a
// tap is one unaligned load and one broadcast weight.
#include "cpu/simd/define_kernels.h"
#include "ops/conv/cpu/along_width/plan.h"
#include "ops/conv/cpu/stage.h"

namespace gradops::GRADOPS_ISA {

struct WidthTask {
  Range groups, tiles;
  Index slice, problem;

  WidthTask(const WidthPlan& plan, Index index) {
    groups = piece(take_coordinate(index, plan.group_blocks), plan.group_block, plan.groups);
    slice = take_coordinate(index, plan.slices.count);
    tiles = plan.slices.tiles_of(slice);
    problem = index;
  }
};

// Fetches the planes that come next while the present ones are worked on.
struct PlanesAhead {
  Cursor source, result;

  template <int kVectors>
  GRADOPS_INLINE void after() {
    source.after<kVectors>();
    result.after<kVectors>();
  }
};

// Calls visit<count>(first) for blocks of at most kWidthFilters filters.
template <class Visit>
GRADOPS_INLINE void for_each_filter_block(Index filters, Visit visit) {
  for (Index first = 0, block = even_piece(filters, kWidthFilters); first < filters;
       first += block) {
    const Index count = min(block, filters - first);
    if (count == 1) visit.template operator()<1>(first);
    if (count == 2) visit.template operator()<2>(first);
    if (count == 3) visit.template operator()<3>(first);
    if (count == 4) visit.template operator()<4>(first);
  }
}

// How many sums of each filter a microkernel keeps, which is also how many pointers it follows.
template <int kFilters>
inline constexpr int kSumsPerFilter = min(kWidthVectors, (kRegisters - 2) / kFilters - 1);

// Stages every other pixel of a plane. A row's last vector overlaps the one before.
template <class E>
[[gnu::noinline]] void stage_every_other(List<Copy> copies, const E* plane, Sum<E>* staged) {
  for (const Copy copy : copies) {
    const E* const from = plane + copy.pixel;
    Sum<E>* const to = staged + copy.slot;
    const Index last = copy.count - kLanes<E>;
    if (last < 0) {
      store(to, load_spaced<2>(from, copy.count), copy.count);
      continue;
    }
    for (Index i = 0; i < last; i += kLanes<E>)
      store(to + i, load_spaced<2>(from + 2 * i, kLanes<E>));
    store(to + last, load_spaced<2>(from + 2 * last, kLanes<E>));
  }
}

// The general way to stage a tile, for any layout and stride.
template <class E>
[[gnu::noinline]] void stage_planes(const WidthPlan& plan, List<Copy> copies,
                                    Pixels<const E> source, Sum<E>* staged) {
  const Index step = plan.tiling.axes[kWidth].segment_step;
  for (const Copy copy : copies) {
    source.read_planes({copy.pixel, copy.count, step}, plan.staged_groups * plan.group_sources,
                       staged + copy.slot, plan.source_pitch);
  }
}

// Stages each tile of a task for each of its sets of staged groups, and calls visit(first group,
// their result, ahead). A tile's lists and padding serve one set after another, and one image
// after another if it is a whole image. start_tile(box) makes lists, and returns how many vectors
// of positions there are.
template <class E, class R, class Start, class Visit>
GRADOPS_INLINE void for_each_staged(const WidthPlan& plan, const WidthTask& task, const E* sources,
                                    R* results, std::byte* scratch, Start start_tile, Visit visit) {
  const Tiling& tiling = plan.tiling;
  Sum<E>* const staged = plan.tile.staged.in<Sum<E>>(scratch);
  const Index channels = plan.staged_groups * plan.group_sources;
  const Index source_step = plan.group_sources * plan.source.plane;
  const Index result_step = plan.group_results * plan.result.plane;
  // A lone plane at a step of 1 or 2 needs none of the general way.
  const Index plain_step = plan.source_is_plane ? tiling.axes[kWidth].segment_step : 0;
  List<Copy> copies;
  Range read{}, written{};
  Index vectors = 1;
  for (Index index = task.tiles.begin; index < task.tiles.end; ++index) {
    Index image = index;
    const Index tile = take_coordinate(image, tiling.tiles);
    if (tiling.tiles > 1 || index == task.tiles.begin) {
      const Box box = tile_box(tiling, tile);
      copies = list_copies(tiling, box, plan.tile.copies.in<Copy>(scratch));
      for (Index c = 0; c < channels; ++c)
        zero_padding(copies, tiling.slots, 1, staged + c * plan.source_pitch);
      read = source_range(tiling, box), written = result_range(tiling, box);
      vectors = max(1, start_tile(box));
    }
    const Index source_rate = ceil_div(read.size() * sizeof(E), vectors);
    const Index result_rate = ceil_div(written.size() * sizeof(E), vectors);
    const Index before = image * plan.groups + task.groups.begin;
    const E* source = sources + before * source_step;
    R* result = results + before * result_step;
    for (Index group = task.groups.begin; group < task.groups.end; group += plan.staged_groups) {
      if (plain_step == 1) {
        for (const Copy copy : copies) convert(staged + copy.slot, source + copy.pixel, copy.count);
      } else if (plain_step == 2) {
        stage_every_other(copies, source, staged);
      } else {
        stage_planes(plan, copies, Pixels{source, plan.source}, staged);
      }
      // Next comes this tile of the next group or, after the last, what follows it in memory.
      const bool is_last = group + 1 == task.groups.end;
      PlanesAhead ahead{
          {address_of(source, is_last ? read.end : source_step + read.begin), source_rate},
          {address_of(result, is_last ? written.end : result_step + written.begin), result_rate}};
      visit(group, result, ahead);
      source += source_step, result += result_step;
    }
  }
}

// Weights are packed by group, term and filter.
template <class E>
void pack_along_width(const WidthPlan& plan, const void* weights, void* packed) {
  Sum<E>* to = static_cast<Sum<E>*>(packed);
  for (Index group = 0; group < plan.groups; ++group) {
    const E* const from = static_cast<const E*>(weights) + group * plan.group_step;
    for (Index offset : plan.term_weights) {
      for (Index k = 0; k < plan.group_results; ++k)
        *to++ = load_one(from + offset + k * plan.filter_step);
    }
  }
}

// Lists a tile's vectors in each phase, or pair of joined phases. Returns how many there are.
template <class T>
Index list_vectors(const WidthPlan& plan, const Box& box, std::byte* scratch) {
  const Tiling& tiling = plan.tiling;
  const Index joined = plan.joined_phases, results = result_box(tiling, box).axes[kWidth].size();
  Row* next_row = plan.tile.rows.in<Row>(scratch);
  WidthVector* next = plan.vectors.in<WidthVector>(scratch);
  const bool in_place = plan.result_in_place;
  Index total = 0;
  for (Index p = 0; p < tiling.phases.size; p += joined) {
    const Rows rows = list_rows(tiling, box, tiling.phases[p], next_row);
    next_row += rows.rows.size;
    WidthVector* const first = next;
    for (const Row row : rows.rows) {
      if (!in_place) {
        for (Index i = 0; i < rows.width; i += kLanes<T>) next++->slot = row.slot + i;
        continue;
      }
      // A row's last vector overlaps the one before.
      for (Index begin = 0; begin < rows.width; begin += kLanes<T>) {
        const Index i = min(begin, max(0, rows.width - kLanes<T>));
        *next++ = {row.slot + i, row.pixel + i * joined, results - i * joined};
      }
    }
    PhaseVectors& list = plan.phases.in<PhaseVectors>(scratch)[p / joined];
    list = {rows, {first, next - first}, {}};
    for (Index i = 0; i < joined; ++i) {
      const Range taps = tiling.phases[p + i].taps;
      list.terms[i] = {taps.begin * plan.group_sources, taps.end * plan.group_sources};
    }
    total += next - first;
    // A microkernel takes several at once, so it may make the last one again.
    for (Index i = 1; next != first && i < kWidthVectors; ++i, ++next) *next = next[-1];
  }
  return total;
}

// Makes the results of kFilters filters in kPhases phases, which alternate along the width.
template <int kFilters, int kPhases, bool kInPlace, class To, class T = Sum<To>>
[[gnu::noinline]] void sum_vectors(const WidthPlan& plan, const PhaseVectors& list, const T* staged,
                                   const T* weights, TileEpilogue<T> epilogue, To* results,
                                   PlanesAhead& shared) {
  constexpr int kVectors = kSumsPerFilter<kFilters> / kPhases, kCount = kLanes<T>;
  const Index filters = kInPlace ? 1 : plan.group_results, pitch = plan.result_pitch;
  const Index* const term_slots = plan.term_slots.data;
  const List<WidthVector> vectors = list.vectors;
  PlanesAhead ahead = shared;
  for (const WidthVector* own = vectors.begin(); own < vectors.end(); own += kVectors) {
    if (kInPlace) ahead.after<kVectors>();
    Vec<T> sums[kPhases][kFilters][kVectors];
    const T* sources[kVectors];
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) sources[v] = staged + own[v].slot;
    GRADOPS_UNROLL
    for (int p = 0; p < kPhases; ++p) {
      GRADOPS_UNROLL
      for (int i = 0; i < kFilters * kVectors; ++i) sums[p][i / kVectors][i % kVectors] = Vec<T>{};
      Index term = list.terms[p].begin;
      const Index end = list.terms[p].end;
      const T* weight = weights + term * filters;
      do {
        const Index slot = term_slots[term];
        GRADOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Vec<T> values = load(sources[v] + slot);
          if (kFilters > 1) keep_in_register(values);
          GRADOPS_UNROLL
          for (int k = 0; k < kFilters; ++k) sums[p][k][v] += values * weight[k];
        }
        weight += filters;
      } while (++term < end);
    }
    GRADOPS_UNROLL
    for (int k = 0; k < kFilters; ++k) {
      const VectorEpilogue<T> finish = epilogue.within(k);
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        To* const to = results + (kInPlace ? own[v].pixel : k * pitch + v * kCount);
        const Index count = kInPlace ? own[v].count : kCount;
        if constexpr (kPhases == 1) {
          store(to, finish(sums[0][k][v]), count);
        } else {
          store_interleaved(to, finish(sums[0][k][v]), finish(sums[1][k][v]), count);
        }
      }
    }
    if (!kInPlace) results += kVectors * kCount;
  }
  shared = ahead;
}

template <class E>
void along_width(const WidthPlan& plan, const PassArrays& arrays, Index index, std::byte* scratch) {
  using T = Sum<E>;
  const WidthTask task(plan, index);
  const Tiling& tiling = plan.tiling;
  const Index filters = plan.group_results, channels = plan.staged_groups * filters;
  const Index group_weights = plan.term_slots.size * filters;
  const T* const staged = plan.tile.staged.in<T>(scratch);
  T* const sums = plan.results.in<T>(scratch);
  const TileEpilogue<T> epilogue = arrays.epilogue<T>(task.problem);
  const T* const weights = arrays.weights.of<T>(task.problem);
  const List<PhaseVectors> lists{plan.phases.in<PhaseVectors>(scratch),
                                 tiling.phases.size / plan.joined_phases};
  // The lists serve each next tile of the same size too, whose results are `shift` pixels further.
  Box box{}, listed{};
  Index shift = 0, vectors = 0;
  const auto start_tile = [&](const Box& next) {
    const Box own = result_box(tiling, box = next);
    bool is_alike = true;
    shift = 0;
    for (int i = 0; i < kAxes; ++i) {
      is_alike &= own.axes[i].size() == listed.axes[i].size();
      shift = shift * tiling.axes[i].result_size + own.axes[i].begin - listed.axes[i].begin;
    }
    if (!is_alike) listed = own, shift = 0, vectors = list_vectors<T>(plan, box, scratch);
    return vectors;
  };
  const auto for_each_group = [&](auto visit) __attribute__((always_inline)) {
    for_each_staged(plan, task, arrays.source.of<E>(task.problem),
                    arrays.result.of<E>(task.problem), scratch, start_tile, visit);
  };
  if (plan.result_in_place) {
    const auto sum =
        plan.joined_phases == 1 ? sum_vectors<1, 1, true, E> : sum_vectors<1, 2, true, E>;
    return for_each_group([&](Index group, E* result, PlanesAhead& ahead) {
      for (const PhaseVectors& list : lists)
        sum(plan, list, staged, weights + group * group_weights, epilogue.from(group),
            result + shift, ahead);
    });
  }
  for_each_group([&](Index group, E* first_result, PlanesAhead& ahead) {
    const Pixels result{first_result, plan.result};
    fill_gaps(tiling, box, result, epilogue.from(group * filters), {0, channels});
    for (const PhaseVectors& list : lists) {
      for (Index i = 0; i < plan.staged_groups; ++i) {
        for_each_filter_block(filters, [&]<int kFilters>(Index first) {
          sum_vectors<kFilters, 1, false>(plan, list,
                                          staged + i * plan.group_sources * plan.source_pitch,
                                          weights + (group + i) * group_weights + first,
                                          epilogue.from((group + i) * filters + first),
                                          sums + (i * filters + first) * plan.result_pitch, ahead);
        });
      }
      const T* from = sums;
      for (const Row& row : list.rows.rows) {
        result.write_planes({row.pixel + shift, list.rows.width, tiling.axes[kWidth].result_step},
                            channels, from, plan.result_pitch);
        from += round_up(list.rows.width, kLanes<T>);
      }
    }
  });
}

// Adds a tile's share to the gradients of kFilters filters for up to kTerms terms. `gradients` has
// a vector for each term and filter. In scratch, the rows of dy are whole vectors.
template <int kFilters, int kTerms, bool kInPlace, bool kPrefetches, class From,
          class T = Sum<From>>
[[gnu::noinline]] void sum_gradients(const WidthPlan& plan, const Rows& rows,
                                     List<Index> term_slots, const T* staged, const From* dy,
                                     T* gradients, const PlanesAhead& shared) {
  constexpr Index kCount = kLanes<T>;
  PlanesAhead ahead = shared;
  Vec<T> sums[kTerms][kFilters];
  Index slots[kTerms];
  GRADOPS_UNROLL
  for (int t = 0; t < kTerms; ++t) {
    slots[t] = term_slots[min(t, term_slots.size - 1)];
    GRADOPS_UNROLL
    for (int k = 0; k < kFilters; ++k) sums[t][k] = Vec<T>{};
  }
  const Index whole = rows.width & -kCount, rest = rows.width - whole, pitch = plan.result_pitch;
  // Beyond a row's end lie inputs that it does not read, and zero times an infinity is not zero.
  const Ints<T> in_row = lane_numbers<T>() < static_cast<LaneInt<T>>(rest);
  const auto masked = [&](Vec<T> values) { return (Vec<T>)((Ints<T>)values & in_row); };
  const auto add = [&]<bool kWhole>(const T* x, const From* from) __attribute__((always_inline)) {
    if (kPrefetches) ahead.after<1>();
    Vec<T> errors[kFilters];
    GRADOPS_UNROLL
    for (int k = 0; k < kFilters; ++k) {
      errors[k] = kWhole     ? load(from + k * pitch)
                  : kInPlace ? load(from, rest)
                             : masked(load(from + k * pitch));
    }
    GRADOPS_UNROLL
    for (int t = 0; t < kTerms; ++t) {
      Vec<T> values = kWhole ? load(x + slots[t]) : masked(load(x + slots[t]));
      if (kFilters > 1) keep_in_register(values);
      GRADOPS_UNROLL
      for (int k = 0; k < kFilters; ++k) sums[t][k] += values * errors[k];
    }
  };
  const From* errors = dy;
  for (const Row& row : rows.rows) {
    const T* x = staged + row.slot;
    if (kInPlace) errors = dy + row.pixel;
    for (const From* const end = errors + whole; errors != end; errors += kCount, x += kCount) {
      asm("" : "+r"(x));  // one pointer for all terms
      add.template operator()<true>(x, errors);
    }
    if (rest == 0) continue;
    add.template operator()<false>(x, errors);
    errors += kCount;
  }
  const Index filters = kInPlace ? 1 : plan.group_results;
  GRADOPS_UNROLL
  for (int i = 0; i < kTerms * kFilters; ++i) {
    const int t = i / kFilters, k = i % kFilters;
    if (t >= term_slots.size) continue;
    T* const gradient = gradients + (t * filters + k) * kCount;
    store(gradient, load(gradient) + sums[t][k]);
  }
}

// The same for all terms. A lone filter has the registers for a 3x3 window, and less waste on
// fewer terms. One pass over dy prefetches for all.
template <int kFilters, bool kInPlace, class From, class T = Sum<From>>
GRADOPS_INLINE void sum_all_gradients(const WidthPlan& plan, const Rows& rows, const T* staged,
                                      const From* dy, T* gradients, const PlanesAhead& ahead) {
  constexpr int kUsual = kSumsPerFilter<kFilters>;
  constexpr int kMost = kFilters == 1 ? 9 : kUsual, kFew = kFilters == 1 ? 4 : kUsual;
  const Index terms = plan.term_slots.size;
  for (Index first = 0, count; first < terms; first += count) {
    count = terms - first <= kMost ? terms - first : even_piece(terms - first, kMost);
    const auto take = [&]<bool kPrefetches>() {
      return count > kUsual ? sum_gradients<kFilters, kMost, kInPlace, kPrefetches, From>
             : count > kFew ? sum_gradients<kFilters, kUsual, kInPlace, kPrefetches, From>
                            : sum_gradients<kFilters, kFew, kInPlace, kPrefetches, From>;
    };
    const auto sum =
        first == 0 ? take.template operator()<kInPlace>() : take.template operator()<false>();
    sum(plan, rows, plan.term_slots.slice({first, first + count}), staged, dy,
        gradients + first * plan.group_results * kLanes<T>, ahead);
  }
}

template <class E>
void along_width_grad(const WidthPlan& plan, const WeightGradArrays& arrays, Index index,
                      std::byte* scratch) {
  using T = Sum<E>;
  const WidthTask task(plan, index);
  const Index filters = plan.group_results, group_sums = plan.term_slots.size * filters * kLanes<T>;
  const T* const staged = plan.tile.staged.in<T>(scratch);
  T *const dy_planes = plan.results.in<T>(scratch), *const sums = plan.sums.in<T>(scratch);
  zero(sums, task.groups.size() * group_sums);
  Rows rows{};
  const auto start_tile = [&](const Box& box) {
    rows = list_rows(plan.tiling, box, plan.tiling.phases[0], plan.tile.rows.in<Row>(scratch));
    return rows.rows.size * ceil_div(rows.width, kLanes<T>);
  };
  const E *const x = arrays.x.of<E>(task.problem), *const dy = arrays.dy.of<E>(task.problem);
  const auto add_in_place = [&](Index group, const E* plane, const PlanesAhead& ahead) {
    T* const own = sums + (group - task.groups.begin) * group_sums;
    sum_all_gradients<1, true>(plan, rows, staged, plane, own, ahead);
  };
  const auto add_through_scratch = [&](Index group, const E* first_dy, const PlanesAhead& ahead) {
    T* to = dy_planes;
    for (const Row& row : rows.rows) {
      Pixels{first_dy, plan.result}.read_planes(
          {row.pixel, rows.width}, plan.staged_groups * filters, to, plan.result_pitch);
      to += round_up(rows.width, kLanes<T>);
    }
    for (Index i = 0; i < plan.staged_groups; ++i) {
      T* const own = sums + (group + i - task.groups.begin) * group_sums;
      for_each_filter_block(filters, [&]<int kFilters>(Index first) {
        sum_all_gradients<kFilters, false>(
            plan, rows, staged + i * plan.group_sources * plan.source_pitch,
            dy_planes + (i * filters + first) * plan.result_pitch, own + first * kLanes<T>, ahead);
      });
    }
  };
  plan.result_in_place
      ? for_each_staged(plan, task, x, dy, scratch, start_tile, add_in_place)
      : for_each_staged(plan, task, x, dy, scratch, start_tile, add_through_scratch);

  const GradientSlice<E> dw{arrays.dw, plan.slices.count, task.problem, task.slice};
  const T* next = sums;
  for (Index group = task.groups.begin; group < task.groups.end; ++group) {
    for (Index offset : plan.term_weights) {
      for (Index k = 0; k < filters; ++k, next += kLanes<T>)
        dw.write_one(group * plan.group_step + offset + k * plan.filter_step,
                     sum_lanes(load(next)));
    }
  }
}

template <class E>
constexpr WidthKernels kWidthKernels = {pack_along_width<E>, along_width<E>, along_width_grad<E>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(WidthKernels, kWidthKernels)
