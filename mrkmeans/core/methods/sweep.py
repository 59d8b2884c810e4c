"""k-means for many values of k at once, with one pass over the rows per round for all of them."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Sequence

import numpy as np

from mrkmeans.core.data.pass_statistics import PassStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.kernels.parallel import map_parallel
from mrkmeans.core.methods.means import KMeansMethod, KMeansStatistics, spill_large_frontier
from mrkmeans.core.methods.method import Method, RoundResult
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.terminal import ProgressMeter

# Values of k are seeded in parallel if one copy of the sample per thread totals at most this many values (128 MB).
MAX_PARALLEL_SEEDING_VALUES = 2**24


@dataclasses.dataclass(frozen=True)
class Sweep(Method[KMeansStatistics]):
    """One k-means state per k, with consecutive ranges of cluster ids. Converged states are skipped."""

    states: tuple[KMeansMethod, ...]
    round_result: RoundResult | None = None
    paused_indices: tuple[int, ...] = ()  # indices of unconverged states that are also skipped

    @classmethod
    def from_initializer(cls, initializer: Initializer, k_values: Sequence[int] = ()) -> Sweep:
        """Initialize each of `k_values` exactly as `fit` would. `max_frontier_rows` is divided among them."""
        initializers = (
            dataclasses.replace(initializer, options=dataclasses.replace(initializer.options, n_clusters=k))
            for k in k_values
        )
        states = []
        is_parallel = initializer.sample.rows.points.size * (os.process_cpu_count() or 1) <= MAX_PARALLEL_SEEDING_VALUES
        with contextlib.closing(ProgressMeter("Seeding")) as meter:
            map_function = map_parallel if is_parallel else map
            for state in map_function(KMeansMethod.from_initializer, initializers):
                states.append(state)
                meter.show_progress(sum(k_values[: len(states)]) / sum(k_values))
        return cls(
            tuple(
                dataclasses.replace(state, max_frontier_rows=-(-state.max_frontier_rows // len(k_values)))
                for state in states
            )
        )

    @property
    def centers(self) -> np.ndarray:
        return np.concatenate([state.centers for state in self.states])

    def prepare_round(self, sample: Sample) -> Sweep:
        return self._replace_states(
            {index: state.prepare_round(sample) for index, state, _, _ in self._list_active_states()}
        )

    def get_max_shuffled_rows(self, population_size: int) -> int:
        return sum(state.get_max_shuffled_rows(population_size) for state in self.states)

    def get_max_reducer_rows(self, population_size: int) -> int:
        """Return the maximum over the states: frontiers are processed sequentially, with the others spilled to disk."""
        return max(state.get_max_reducer_rows(population_size) for state in self.states)

    def scan_block(self, rows: Rows) -> KMeansStatistics:
        return PassStatistics.merge(
            [state.scan_block(rows).shift_ids(start) for _, state, start, _ in self._list_active_states()]
        )

    def trim_selected_rows(self, statistics: KMeansStatistics) -> KMeansStatistics:
        first_id, last_id = statistics.ids[0], statistics.ids[-1]
        return spill_large_frontier(
            PassStatistics.merge(
                [
                    state.trim_selected_rows(statistics.select_id_range(start, stop)).shift_ids(start)
                    for _, state, start, stop in self._list_active_states()
                    if start <= last_id and first_id < stop
                ]
            )
        )

    def update_state(self, statistics: KMeansStatistics) -> Sweep:
        next_sweep = self._replace_states(
            {
                index: state.update_state(statistics.select_id_range(start, stop))
                for index, state, start, stop in self._list_active_states()
            }
        )
        round_results = [state.round_result for state in next_sweep.states if state.round_result]
        objective = sum(round_result.objective for round_result in round_results)
        is_converged = not next_sweep._list_active_states()
        return dataclasses.replace(
            next_sweep,
            round_result=dataclasses.replace(
                round_results[-1], objective=objective, is_converged=is_converged, reassigned_count=None
            ),
        )

    def _list_active_states(self) -> list[tuple[int, KMeansMethod, int, int]]:
        """Return (index, state, start id, stop id) for each state that is neither converged nor paused."""
        starts = [0, *itertools.accumulate(len(state.centers) + 1 for state in self.states)]
        return [
            (index, state, starts[index], starts[index + 1])
            for index, state in enumerate(self.states)
            if not (state.round_result and state.round_result.is_converged) and index not in self.paused_indices
        ]

    def _replace_states(self, states_by_index: dict[int, KMeansMethod]) -> Sweep:
        states = tuple(states_by_index.get(index, state) for index, state in enumerate(self.states))
        return dataclasses.replace(self, states=states)
