"""Read the first rows of each input file, from which the driver infers the schema. Map only.

The driver reads these samples itself, unless there are so many files that a job is faster.
"""

import contextlib
from collections.abc import Iterator

from mrjob.step import MRStep

from mrkmeans.errors import UserError
from mrkmeans.formats.readers.inference import read_schema_sample
from mrkmeans.jobs.base import BlockJob, KeyValuePairs
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.hdfs import RangeClient


class SchemaSampleJob(BlockJob):
    def steps(self) -> list[MRStep]:
        return [MRStep(mapper=self.mapper_read_schema_samples)]

    def mapper_read_schema_samples(self, _: None, files: Iterator[InputFile]) -> KeyValuePairs:
        """Files → (path, its SchemaSample or an error message)."""
        options, is_only_file = self.state
        with contextlib.closing(RangeClient(self.hadoop_command)) as client:
            for file in files:
                try:
                    yield None, (file.path, read_schema_sample(file, options, client.open, is_only_file))
                except UserError as error:
                    yield None, (file.path, str(error))


if __name__ == "__main__":
    SchemaSampleJob.run()
