"""The team's own code: loaders that yield inputs with their labels, and the detector's post-processing."""

import numpy as np

SIDE = 32
CELL = 4


def draw(seed):
    """A noisy picture of a square, a frame or a cross. Returns it, its class and its box."""
    random = np.random.default_rng(seed)
    kind, size = random.integers(3), random.integers(8, 15)
    left, top = random.integers(SIDE - size, size=2)
    shape = np.full((size, size), float(kind != 2))
    if kind == 1:
        shape[2:-2, 2:-2] = 0
    if kind == 2:
        shape[size // 2 - 1 : size // 2 + 1] = shape[:, size // 2 - 1 : size // 2 + 1] = 1
    picture = random.normal(0, 0.3, (1, 1, SIDE, SIDE))
    picture[..., top : top + size, left : left + size] += shape
    return picture.astype(np.float32), kind, [left, top, left + size, top + size]


def classes():
    for seed in range(500):
        picture, kind, _ = draw(seed)
        yield {"image": picture}, kind


def boxes():
    for seed in range(500):
        picture, _, box = draw(seed)
        yield {"image": picture}, {"boxes": [box]}


def dark():
    """A mistake: pictures for calibrating that were scaled once too often."""
    for seed in range(500, 520):
        yield {"image": draw(seed)[0] / 20}


def decode(outputs):
    """The box of the cell with the best score."""
    scores, *sides = outputs["cells"][0]
    row, column = np.unravel_index(scores.argmax(), scores.shape)
    left, top, right, bottom = (CELL * side[row, column] for side in sides)
    x, y = CELL * (column + 0.5), CELL * (row + 0.5)
    return {"boxes": [[x - left, y - top, x + right, y + bottom]], "scores": [1 / (1 + np.exp(-scores.max()))]}
