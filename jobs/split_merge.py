"""One round of dynamic k: split dispersed clusters and merge nearby ones.

    python jobs/split_merge.py --layout layout.json --state state.json blocks > next.json

The state holds the mean set and the tree (mrkmeans.core.methods.split_merge), and the output is the next state.
"""

from mrkmeans.jobs.lloyd import LloydJob


class SplitMergeJob(LloydJob):
    """The two steps of LloydJob, with a SplitMerge state.

    Map #1 sends each cluster's sample, Reduce #1 proposes its split, and Reduce #2 decides on the splits and merges.
    """

    finds_k = True


if __name__ == "__main__":
    SplitMergeJob.run()
