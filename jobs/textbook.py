"""One Lloyd iteration with the article's record format, in plain Python.

    python jobs/textbook.py data/six_points.records

A round's output is the next round's input. Each line is

    point id <tab> [position, mean id, [[mean id, position], ...]]

Every record contains the entire mean set, so this job is only a reference implementation: jobs/lloyd.py
computes the same means from a small fraction of the bytes.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any

from mrjob.job import MRJob
from mrjob.protocol import StandardJSONProtocol
from mrjob.step import MRStep

IdValuePairs = Iterator[tuple[int, Any]]


class TextbookJob(MRJob):
    INPUT_PROTOCOL = INTERNAL_PROTOCOL = OUTPUT_PROTOCOL = StandardJSONProtocol

    def steps(self) -> list[MRStep]:
        return [
            MRStep(
                mapper_init=self.mapper_1_init,
                mapper=self.mapper_1_assign_points,
                reducer=self.reducer_1_recompute_mean,
            ),
            MRStep(mapper=self.mapper_2_pass_through, reducer=self.reducer_2_rebroadcast_means),
        ]

    def mapper_1_init(self) -> None:
        self.has_emitted_means = False

    def mapper_1_assign_points(self, point_id: int, record: list[Any]) -> IdValuePairs:
        """Map #1: point id → (position, mean id, mean set) becomes mean id → (point id, position)."""
        position, _, means = record
        if not self.has_emitted_means:
            # Reduce #1 needs the ids of all means, and a mean with no points must be retained.
            self.has_emitted_means = True
            for mean_id, _ in means:
                yield mean_id, ["means", means]
        # Ties are broken by the lexicographic order of the means' coordinates.
        nearest_id, _ = min(means, key=lambda mean: (sum((x - y) ** 2 for x, y in zip(position, mean[1])), mean[1]))
        yield nearest_id, ["point", [point_id, position]]

    def reducer_1_recompute_mean(self, mean_id: int, values: Iterator[list[Any]]) -> IdValuePairs:
        """Reduce #1: emit the mean's points under its id, and its new position under every mean's id."""
        points, means = [], {}
        for tag, value in values:
            if tag == "point":
                points.append(value)
            else:
                means = dict(value)
        columns = zip(*(position for _, position in points))
        mean = [math.fsum(column) / len(points) for column in columns] or means[mean_id]
        yield mean_id, ["points", points]
        for other_id in means:
            yield other_id, ["mean", [mean_id, mean]]

    def mapper_2_pass_through(self, mean_id: int, value: list[Any]) -> IdValuePairs:
        """Map #2: the identity function."""
        yield mean_id, value

    def reducer_2_rebroadcast_means(self, mean_id: int, values: Iterator[list[Any]]) -> IdValuePairs:
        """Reduce #2: each of the mean's points gets the new mean set, in the form that Map #1 reads."""
        points, means = [], []
        for tag, value in values:
            if tag == "points":
                points = value
            else:
                means.append(value)
        means.sort()
        for point_id, position in points:
            yield point_id, [position, mean_id, means]


if __name__ == "__main__":
    try:
        TextbookJob.run()
    except (ValueError, TypeError) as error:
        sys.exit(f"The input is not in this job's record format ({error}). To run a CSV file, use drivers/textbook.py.")
