"""Active learning algorithms: margin uncertainty, facility location and agglomerative clustering."""

import heapq

import numpy as np
from scipy.cluster.hierarchy import linkage, to_tree
from scipy.spatial.distance import squareform

MAX_COMPONENTS = 48
MAX_CLUSTER_SIZE = 12
MAX_CLUSTER_DISTANCE = 0.5
"""The mean cosine distance above which two clusters are not merged."""
BASE_PRIORITY = 0.25
"""Added to every document's uncertainty, so that a large confident cluster outranks a small uncertain one."""


def reduce_dimensions(rows: np.ndarray) -> np.ndarray:
    """Project `rows` of shape [documents, width] onto their principal components, at unit norm."""
    centred = rows - rows.mean(0)
    count = min(MAX_COMPONENTS, max(2, len(rows) // 4))
    points = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -count:]
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-6)


def compute_uncertainty(probabilities: np.ndarray) -> np.ndarray:
    """Return one minus the top-two margin of `probabilities` of shape [documents, classes]."""
    second, best = np.sort(probabilities, axis=1)[:, -2:].T
    return 1 - (best - second)


def select_representatives(
    points: np.ndarray, weights: np.ndarray, is_labelled: np.ndarray, count: int
) -> list[int]:
    """Return up to `count` indices of `points` by greedy facility location on cosine similarity.

    Args:
        weights: The importance of covering each document, with shape [documents].
        is_labelled: A mask of shape [documents]. Labelled documents count as already selected.
    """
    coverage = (points @ points[is_labelled].T).max(1, initial=0)

    def compute_gain(index: int) -> float:
        return float(np.maximum(points @ points[index] - coverage, 0) @ weights)

    # Lazy greedy: gains only decrease, so an updated gain that is still the largest is the maximum.
    heap = [(-compute_gain(index), index) for index in np.flatnonzero(~is_labelled).tolist()]
    heapq.heapify(heap)
    selected: list[int] = []
    while heap and len(selected) < count:
        _, index = heapq.heappop(heap)
        updated = (-compute_gain(index), index)
        if heap and updated > heap[0]:
            heapq.heappush(heap, updated)
        else:
            selected.append(index)
            coverage = np.maximum(coverage, points @ points[index])
    return selected


def cluster_documents(points: np.ndarray, probabilities: np.ndarray | None) -> list[np.ndarray]:
    """Partition `points` into small clusters of indices, in descending order of total uncertainty.

    Within a cluster, indices are sorted by distance to the others, so outliers come last.
    """
    if len(points) < 2:
        return list(np.arange(len(points))[:, None])
    distances, priorities = 1 - points @ points.T, np.ones(len(points))
    if probabilities is not None:
        # Confident predictions of the same class reduce the distance, whatever the embeddings.
        distances *= 1 - (probabilities @ probabilities.T) ** 2
        best = probabilities.argmax(1)
        distances += MAX_CLUSTER_DISTANCE * (best[:, None] != best)
        priorities = compute_uncertainty(probabilities) + BASE_PRIORITY
    tree = to_tree(linkage(squareform(distances.clip(0), checks=False), "average"))
    clusters, pending = [], [tree]
    while pending:
        node = pending.pop()
        if node.count <= MAX_CLUSTER_SIZE and node.dist <= MAX_CLUSTER_DISTANCE:
            indices = np.array(node.pre_order())
            clusters.append(indices[np.argsort(distances[np.ix_(indices, indices)].sum(1), kind="stable")])
        else:
            pending += [node.left, node.right]
    return sorted(clusters, key=lambda indices: -priorities[indices].sum())
