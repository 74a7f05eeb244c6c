"""k-means, to initialise Baum-Welch. Centres are (dimensions, clusters padded to whole vectors)."""

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.vectors import LANES, broadcast, fma, load, store

_ITERATIONS = 10


@kernel
def cluster_points(points: Floats, uniforms: Floats, features: Floats, labels: Ints) -> None:
    """Fit len(uniforms) + 1 centres to `points`, and label `features` by the nearest centre."""
    count, size = len(uniforms) + 1, points.shape[1]
    width = count + -count % LANES
    centres, sums = np.zeros((size, width)), np.zeros((size + 1, width))
    distances = np.zeros((1, max(len(points), width)))[0]
    _seed_centres(points, uniforms, centres, distances)
    for _ in range(_ITERATIONS):
        for point in points:
            label = _find_nearest(point, centres, count, distances)
            sums[size, label] += 1
            for k in range(size):
                sums[k, label] += point[k]
        for label in range(count):
            for k in range(size if sums[size, label] else 0):  # an empty cluster keeps its centre
                centres[k, label], sums[k, label] = sums[k, label] / sums[size, label], 0.0
            sums[size, label] = 0.0
    for t in range(len(features)):
        labels[t] = _find_nearest(features[t], centres, count, distances)


@inline
def _seed_centres(points: Floats, uniforms: Floats, centres: Floats, distances: Floats) -> None:
    """k-means++: choose each point in proportion to its squared distance from earlier centres."""
    chosen = 0
    for label in range(len(uniforms) + 1):
        for k in range(len(centres)):
            centres[k, label] = points[chosen, k]
        total = 0.0
        for t in range(len(points)):
            square = 0.0
            for k in range(len(centres)):
                square += (points[t, k] - centres[k, label]) ** 2
            distances[t] = min(distances[t], square) if label else square
            total += distances[t]
        chosen, remaining = 0, total * uniforms[label] if label < len(uniforms) else 0.0
        while chosen < len(points) - 1 and remaining >= distances[chosen]:
            chosen, remaining = chosen + 1, remaining - distances[chosen]


@inline
def _find_nearest(point: Floats, centres: Floats, count: int, distances: Floats) -> int:
    width = centres.shape[1]
    for lane in range(0, width, LANES):
        squares = broadcast(0.0)
        for k in range(len(point)):
            delta = load(centres, k * width + lane) - simd.load_broadcast(point, k)
            squares = fma(delta, delta, squares)
        store(distances, lane, squares)
    best, min_distance = 0, distances[0]
    for label in range(1, count):
        distance = distances[np.uint64(label)]
        best, min_distance = label if distance < min_distance else best, min(distance, min_distance)
    return best
