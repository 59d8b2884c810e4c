import json
import math

import pytest

from mrkmeans.core.auto_k.tree import (
    ClusterTransition,
    NodeMetrics,
    create_tree,
    finalize_leaves,
    record_round,
    render_tree,
    tree_from_json_fields,
)


@pytest.fixture
def tree():
    """Three clusters: the first is split, one of its children merges with the second, and the third is empty."""
    metrics_before = {0: NodeMetrics(30, 4.0, 9.0), 1: NodeMetrics(15, 1.0, 9.0)}
    metrics_after = [NodeMetrics(20, 1.0, 8.0), NodeMetrics(25, 1.5, 8.0)]
    transitions = [ClusterTransition(0, 0, 20), ClusterTransition(0, 1, 10), ClusterTransition(1, 1, 15)]
    return record_round(
        create_tree(3), 1, transitions, metrics_before, metrics_after, {0: "high variance"}, "small distance"
    )


def test_renders_round_with_reasons(tree):
    assert render_tree(finalize_leaves(tree, [1, 0], [19, 26], [1.1, 1.4], [7.5, 7.5])).splitlines() == [
        "K0=3 -> k=2 (splits 1, merges 1, dropped 1)",
        "|- #1 size=30 inner=4 ext=9 - split in round 1: high variance",
        "|  |- #4 [cluster 1] size=19 inner=1.1 ext=7.5",
        "|  `- #5 size=10 - merged into #6 in round 1: small distance",
        "|- #2 size=15 inner=1 ext=9 - merged into #6 in round 1: small distance",
        "|  `- #6 [cluster 0] size=26 inner=1.4 ext=7.5 (merge of 2)",
        "`- #3 size=0 - dropped in round 1: no rows",
    ]


def test_parent_and_child_references_are_consistent(tree):
    assert all(node.id in tree.nodes[node.parent].children for node in tree.nodes[1:])
    assert all(tree.nodes[child].parent == node.id for node in tree.nodes for child in node.children)


def test_tree_round_trips_through_strict_json(tree):
    tree = finalize_leaves(tree, [-1, 0], [0, 45], [0, 3.0], [math.inf, math.inf])
    assert (tree.leaves, tree.dropped_count) == ((6,), 2)
    assert tree_from_json_fields(json.loads(json.dumps(tree.to_json_fields(), allow_nan=False))) == tree


def test_finalize_leaves_requires_one_value_per_leaf(tree):
    with pytest.raises(ValueError, match="expected 2 values"):
        finalize_leaves(tree, [0], [1], [1], [1])


def test_thousands_of_merged_nodes_are_rendered_as_a_count():
    transitions = [ClusterTransition(source, source % 3, 1) for source in range(5000)]
    metrics_before = dict.fromkeys(range(5000), NodeMetrics(1, 0.0, 0.1))
    text = render_tree(
        record_round(
            create_tree(5000), 1, transitions, metrics_before, [NodeMetrics(1667, 1.0, 5.0)] * 3, {}, "small distance"
        )
    )
    assert len(text.splitlines()) == 8
    assert "others: 4,997 merged" in text
