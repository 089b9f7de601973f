#include "ops/conv/cpu/run.h"

#include "cpu/reduce/sliced_sum.h"

namespace gradops {
namespace {

// Problems with weights of their own go in waves, which bounds the packed weights.
struct Waves {
  Waves(const ConvGeometry& geometry, const Packing& packing)
      : bytes_each(packing.elements * element_bytes(packing.element)),
        packed(
            even_piece(max(geometry.weight_problems, 1), kPackedWeightBytes / max(bytes_each, 1))),
        problems(geometry.weight_problems == 1 ? geometry.problems : packed) {}
  Index bytes() const { return packed * bytes_each; }
  Index bytes_each, packed, problems;
};

Index partial_sum_bytes(const ConvGeometry& geometry, Index slices, const Machine& machine) {
  return slices == 1 ? 0 : machine.bytes_of_sums(geometry.problems * slices * geometry.weights());
}

template <class Arrays>
Index workers_for(const Tasks<Arrays>& tasks, Index problems, const Machine& machine) {
  return min(machine.threads, problems * tasks.per_problem);
}

template <class Arrays>
void share(const Tasks<Arrays>& tasks, Arrays& arrays, const Scratch& scratch, Index workers,
           const ThreadPool& pool) {
  arrays.shared = scratch.shared();
  parallel_for(pool, workers, tasks.sharing.tasks, [&](Index task, Index worker) {
    tasks.sharing.run(arrays, task, scratch.of_worker(worker));
  });
}

// The bias as an Epilogue wants it: widened, with a vector of slack.
class WideBias {
 public:
  WideBias(const Operand& bias, const Layer& layer) : step_(bias.problem_step) {
    if (!bias.data) return;
    const Index channels = result_image(layer.geometry, layer.pass).channels;
    const Index count = step_ == 0 ? channels : layer.geometry.problems * channels;
    storage_.resize(layer.machine.bytes_of_sums(count + layer.machine.lanes()));
    widen_array(storage_.data(), bias.data, count, layer.machine);
  }
  Operand operand() const { return {storage_.empty() ? nullptr : storage_.data(), step_}; }

 private:
  std::vector<std::byte> storage_;
  Index step_;
};

}  // namespace

Index scratch_bytes(const ConvTasks& tasks, const Layer& layer) {
  return tasks.sharing.bytes + Waves(layer.geometry, tasks.packing).bytes() +
         workers_for(tasks, layer.geometry.problems, layer.machine) * tasks.worker_bytes;
}

Index scratch_bytes(const GradTasks& tasks, const Layer& layer) {
  return tasks.sharing.bytes + partial_sum_bytes(layer.geometry, tasks.slices, layer.machine) +
         workers_for(tasks, layer.geometry.problems, layer.machine) * tasks.worker_bytes;
}

void run_tasks(const ConvTasks& tasks, const Layer& layer, const ConvArrays& arrays,
               const ThreadPool& pool, Operand filter_magnitudes, Result deferred) {
  const ConvGeometry& geometry = layer.geometry;
  const Machine& machine = layer.machine;
  const Index workers = workers_for(tasks, geometry.problems, machine);
  if (workers == 0) return;
  const Packing& packing = tasks.packing;
  const Waves waves(geometry, packing);
  const Scratch scratch(tasks.sharing.bytes + waves.bytes(), tasks.worker_bytes, workers);
  std::byte* const packed_weights = scratch.shared() + tasks.sharing.bytes;
  const WideBias bias(arrays.bias, layer);
  const Index bytes = element_bytes(machine.element);

  for (Index first = 0; first < geometry.problems; first += waves.problems) {
    const Index problems = min(waves.problems, geometry.problems - first);
    const Index packed = min(waves.packed, problems);
    const auto from_first = [&](auto array, Index element_size) {
      array.data = array.of(first, element_size);
      return array;
    };
    PassArrays wave{.source = from_first(arrays.source, bytes),
                    .weights = from_first(arrays.weights, bytes),
                    .bias = from_first(bias.operand(), sum_bytes(machine.element)),
                    .result = from_first(arrays.result, bytes),
                    .filter_magnitudes = from_first(filter_magnitudes, sizeof(float)),
                    .deferred = from_first(deferred, 1)};
    if (packing.tasks > 0) {
      const Index packers = machine.for_moving(2.0 * packed * packing.elements).threads;
      parallel_for(pool, packers, packed * packing.tasks, [&](Index task, Index) {
        const Index problem = task / packing.tasks;
        packing.run(wave.weights.of(problem, bytes), packed_weights + problem * waves.bytes_each,
                    task % packing.tasks);
      });
      wave.weights = {packed_weights, waves.packed == 1 ? 0 : packing.elements};
    }
    share(tasks, wave, scratch, workers, pool);
    parallel_for(pool, workers, problems * tasks.per_problem, [&](Index task, Index worker) {
      tasks.run(wave, task, scratch.of_worker(worker));
    });
  }
}

void run_tasks(const GradTasks& tasks, const Layer& layer, const WeightGradArrays& arrays,
               const ThreadPool& pool) {
  const auto& [geometry, pass, machine] = layer;
  const Index workers = workers_for(tasks, geometry.problems, machine);
  const Scratch scratch(tasks.sharing.bytes + partial_sum_bytes(geometry, tasks.slices, machine),
                        tasks.worker_bytes, workers);
  WeightGradArrays sliced = arrays;
  std::byte* const partial_sums = scratch.shared() + tasks.sharing.bytes;
  if (tasks.slices > 1) sliced.dw = {partial_sums, geometry.weights()};
  share(tasks, sliced, scratch, workers, pool);
  // Neighbouring slices follow each other in memory, so a thread takes several.
  const Index count = geometry.problems * tasks.per_problem;
  const Slices task_groups{min(count, machine.wanted_tasks()), count};
  parallel_for(pool, workers, task_groups.count, [&](Index group, Index worker) {
    const Range own = task_groups.tiles_of(group);
    for (Index task = own.begin; task < own.end; ++task)
      tasks.run(sliced, task, scratch.of_worker(worker));
  });
  if (tasks.slices > 1) {
    add_slices(partial_sums, geometry.problems, tasks.slices, geometry.weights(), arrays.dw.data,
               machine, pool);
  }
}

}  // namespace gradops
