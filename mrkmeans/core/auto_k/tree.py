"""The history of a dynamic-k run, as the multi-branch tree of Bao and Huang (2017).

The root's children are the K0 initial clusters, and a split adds children to a node. A merge creates a new node, as a
child of the largest of its sources; every source references it in `merged_into`.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mrkmeans.record import Record

ROOT_NODE_ID = 0
STATUS_SPLIT, STATUS_MERGED, STATUS_DROPPED = "split", "merged", "dropped"
# If a node has more than this many childless children that were merged or dropped, they are printed as a count, so that
# the output stays short for thousands of initial clusters.
MAX_LISTED_REMOVED_NODES = 6


@dataclasses.dataclass(frozen=True)
class TreeNode(Record):
    """One cluster. Its metrics are sample estimates, until `finalize_leaves` sets those of the leaves."""

    id: int
    parent: int | None
    children: tuple[int, ...] = ()
    size: float | None = None
    mean_distance: float | None = None  # mean distance of the rows to the center
    nearest_center_distance: float | None = None  # distance to the nearest other center; None if there is none
    created_round: int = 0  # 0 for the initial clusters
    merged_from: tuple[int, ...] = ()
    status: str | None = None  # a STATUS_* constant; None while the cluster is active
    removed_round: int | None = None  # the round that set `status`
    reason: str | None = None
    merged_into: int | None = None
    cluster: int | None = None  # an active leaf's cluster index in the final model

    def to_json_fields(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "parent": self.parent,
            "children": self.children,
            "size": self.size,
            "inner": self.mean_distance,
            "ext": self.nearest_center_distance,
            "born": self.created_round,
            "merged_from": self.merged_from,
            "fate": self.status,
            "round": self.removed_round,
            "reason": self.reason,
            "merged_into": self.merged_into,
            "cluster": self.cluster,
        }

    @classmethod
    def from_json_fields(cls, fields: Mapping[str, Any]) -> TreeNode:
        return cls(
            id=fields["id"],
            parent=fields["parent"],
            children=tuple(fields["children"]),
            size=fields.get("size"),
            mean_distance=fields.get("inner"),
            nearest_center_distance=fields.get("ext"),
            created_round=fields.get("born", 0),
            merged_from=tuple(fields["merged_from"]),
            status=fields.get("fate"),
            removed_round=fields.get("round"),
            reason=fields.get("reason"),
            merged_into=fields.get("merged_into"),
            cluster=fields.get("cluster"),
        )


@dataclasses.dataclass(frozen=True)
class ClusterTree(Record):
    """All nodes, indexed by id, and the ids of the active leaves in the order of the centers."""

    nodes: tuple[TreeNode, ...]
    leaves: tuple[int, ...]

    # As in the paper, one split or merge changes k by one: k = K0 + splits - merges - dropped.
    @property
    def split_count(self) -> int:
        return sum(len(node.children) - 1 for node in self.nodes if node.status == STATUS_SPLIT)

    @property
    def merge_count(self) -> int:
        return sum(len(node.merged_from) - 1 for node in self.nodes if node.merged_from)

    @property
    def dropped_count(self) -> int:
        return sum(node.status == STATUS_DROPPED for node in self.nodes)

    def to_json_fields(self) -> dict[str, Any]:
        return {"nodes": [node.to_json_fields() for node in self.nodes], "leaves": self.leaves}


@dataclasses.dataclass(frozen=True)
class NodeMetrics:
    """The metrics that a `TreeNode` stores for its cluster."""

    size: float
    mean_distance: float
    nearest_center_distance: float | None


@dataclasses.dataclass(frozen=True)
class ClusterTransition:
    """Rows of total weight `size` move from the center at index `source` to the next round's center `target`."""

    source: int
    target: int
    size: float


def create_tree(k0: int) -> ClusterTree:
    """Return the tree of `k0` initial clusters, before the first round."""
    leaves = tuple(range(1, k0 + 1))
    return ClusterTree(
        (TreeNode(ROOT_NODE_ID, None, leaves), *(TreeNode(leaf, ROOT_NODE_ID) for leaf in leaves)), leaves
    )


def record_round(
    tree: ClusterTree,
    round_number: int,
    transitions: Sequence[ClusterTransition],
    metrics_before: Mapping[int, NodeMetrics],
    metrics_after: Sequence[NodeMetrics],
    split_reasons: Mapping[int, str],
    merge_reason: str,
) -> ClusterTree:
    """Return `tree` with one round recorded.

    `metrics_before` and `split_reasons` are indexed by source center, and `metrics_after` by target center. A source
    with several transitions is split, and one with none is dropped. A target with several is a merge. The children of a
    split have different targets, so the same round never merges them.
    """
    nodes = list(tree.nodes)

    def update_node(node_id: int, **fields: Any) -> None:
        nodes[node_id] = dataclasses.replace(nodes[node_id], **fields)

    def add_node(parent: int, **fields: Any) -> int:
        nodes.append(TreeNode(len(nodes), parent, created_round=round_number, **fields))
        update_node(parent, children=(*nodes[parent].children, len(nodes) - 1))
        return len(nodes) - 1

    transitions_by_source = collections.defaultdict(list)
    for transition in transitions:
        transitions_by_source[transition.source].append(transition)
    source_nodes_by_target: list[list[int]] = [[] for _ in metrics_after]
    for source, leaf in enumerate(tree.leaves):
        if not transitions_by_source[source]:
            update_node(leaf, size=0.0, status=STATUS_DROPPED, removed_round=round_number, reason="no rows")
            continue
        update_node(leaf, **vars(metrics_before[source]))
        if len(transitions_by_source[source]) == 1:
            source_nodes_by_target[transitions_by_source[source][0].target].append(leaf)
            continue
        update_node(leaf, status=STATUS_SPLIT, removed_round=round_number, reason=split_reasons[source])
        for transition in transitions_by_source[source]:
            source_nodes_by_target[transition.target].append(add_node(leaf, size=transition.size))

    leaves = []
    for source_nodes, metrics in zip(source_nodes_by_target, metrics_after):
        leaf = max(source_nodes, key=lambda source_node: nodes[source_node].size or 0.0)
        if len(source_nodes) > 1:
            leaf = add_node(leaf, merged_from=tuple(source_nodes))
            for source_node in source_nodes:
                update_node(
                    source_node, status=STATUS_MERGED, removed_round=round_number, reason=merge_reason, merged_into=leaf
                )
        update_node(leaf, **vars(metrics))
        leaves.append(leaf)
    update_node(ROOT_NODE_ID, size=sum(metrics.size for metrics in metrics_after))
    return ClusterTree(tuple(nodes), tuple(leaves))


def finalize_leaves(
    tree: ClusterTree,
    clusters: Iterable[int],
    sizes: Iterable[float],
    mean_distances: Iterable[float],
    nearest_center_distances: Iterable[float],
) -> ClusterTree:
    """Set the leaves' final cluster indices and exact metrics. All four iterables are in the order of `tree.leaves`.

    A negative index drops a leaf that the final rounds left empty. An infinite center distance is stored as None.
    """
    columns = [list(column) for column in (clusters, sizes, mean_distances, nearest_center_distances)]
    if any(len(column) != len(tree.leaves) for column in columns):
        raise ValueError(
            f"expected {len(tree.leaves)} values each in clusters, sizes, mean_distances and nearest_center_distances, "
            f"got {list(map(len, columns))}"
        )
    nodes = list(tree.nodes)
    for leaf, cluster, size, mean_distance, center_distance in zip(tree.leaves, *columns):
        if cluster < 0:
            nodes[leaf] = dataclasses.replace(nodes[leaf], size=0.0, status=STATUS_DROPPED, reason="no rows")
        else:
            metrics = NodeMetrics(
                float(size), float(mean_distance), float(center_distance) if math.isfinite(center_distance) else None
            )
            nodes[leaf] = dataclasses.replace(nodes[leaf], cluster=int(cluster), **vars(metrics))
    leaves = tuple(leaf for leaf in tree.leaves if nodes[leaf].status is None)
    nodes[ROOT_NODE_ID] = dataclasses.replace(nodes[ROOT_NODE_ID], size=sum(nodes[leaf].size or 0.0 for leaf in leaves))
    return ClusterTree(tuple(nodes), leaves)


def tree_from_json_fields(fields: Mapping[str, Any]) -> ClusterTree:
    """Invert `ClusterTree.to_json_fields`. Accepts lists for tuples, as JSON decoding produces."""
    return ClusterTree(tuple(map(TreeNode.from_json_fields, fields["nodes"])), tuple(fields["leaves"]))


def render_tree(tree: ClusterTree) -> str:
    """Return the tree as indented text, one node per line."""
    lines = [
        f"K0={len(tree.nodes[ROOT_NODE_ID].children)} -> k={len(tree.leaves)}"
        f" (splits {tree.split_count}, merges {tree.merge_count}, dropped {tree.dropped_count})"
    ]
    pending = _format_children(tree, tree.nodes[ROOT_NODE_ID], "")
    while pending:
        line, node, indent = pending.pop()
        lines.append(line)
        if node is not None:
            pending += _format_children(tree, node, indent)
    return "\n".join(lines)


def _format_children(tree: ClusterTree, parent: TreeNode, indent: str) -> list[tuple[str, TreeNode | None, str]]:
    """Return (line, node, indent of its children) for each child of `parent`, last child first."""
    children = [tree.nodes[child] for child in parent.children]
    removed_counts = collections.Counter(node.status for node in children if node.status and not node.children)
    entries: list[tuple[str, TreeNode | None]]
    if sum(removed_counts.values()) > MAX_LISTED_REMOVED_NODES:
        entries = [(_format_node(node), node) for node in children if node.children or not node.status]
        counts = ", ".join(f"{count:,} {status}" for status, count in sorted(removed_counts.items()))
        entries.append((f"others: {counts}", None))
    else:
        entries = [(_format_node(node), node) for node in children]
    return [
        (indent + ("|- " if index else "`- ") + text, node, indent + ("|  " if index else "   "))
        for index, (text, node) in enumerate(reversed(entries))
    ]


def _format_node(node: TreeNode) -> str:
    tokens = [f"#{node.id}"]
    if node.cluster is not None:
        tokens.append(f"[cluster {node.cluster}]")
    if node.size is not None:
        tokens.append(f"size={node.size:,.0f}" if node.size >= 100 else f"size={node.size:.3g}")
    metrics = {"inner": node.mean_distance, "ext": node.nearest_center_distance}
    tokens += [f"{name}={value:.4g}" for name, value in metrics.items() if value is not None]
    if node.merged_from:
        tokens.append(f"(merge of {len(node.merged_from):,})")
    if node.status:
        merge_suffix = "" if node.merged_into is None else f" into #{node.merged_into}"
        round_suffix = "at the end" if node.removed_round is None else f"in round {node.removed_round}"
        tokens.append(f"- {node.status}{merge_suffix} {round_suffix}: {node.reason}")
    return " ".join(tokens)
