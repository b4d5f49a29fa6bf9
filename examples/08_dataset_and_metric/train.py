"""Trains a classifier and a detector of shapes, in a few seconds."""

import warnings

import numpy as np
import torch
from shapes import CELL, SIDE, draw
from torch import nn
from torch.nn import functional

warnings.simplefilter("ignore")
torch.manual_seed(0)
torch.set_num_threads(1)
pictures, kinds, boxes = (torch.tensor(np.array(own)) for own in zip(*map(draw, range(1000, 3000)), strict=True))


def network(*head):
    layers = [nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(16, 16, 5, 1, 2), nn.ReLU(), *head)


def of_classes(logits, batch):
    return functional.cross_entropy(logits, kinds[batch])


def of_boxes(cells, batch):
    """The cell at a box's centre has the best score, and it and its neighbours know how far the four sides are."""
    box = boxes[batch, :, None, None] / CELL
    y, x = torch.meshgrid(*[torch.arange(SIDE // CELL) + 0.5] * 2, indexing="ij")
    sides = torch.stack([x - box[:, 0], y - box[:, 1], box[:, 2] - x, box[:, 3] - y], 1)
    distance = (sides[:, :2] - sides[:, 2:]).abs().amax(1)
    near = (distance < 2)[:, None].expand_as(sides)
    centres = functional.cross_entropy(cells[:, 0].flatten(1), distance.flatten(1).argmin(1))
    return centres + 4 * functional.l1_loss(cells[:, 1:][near], sides[near])


for name, output, model, loss in (
    ("classifier", "logits", network(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, 3)), of_classes),
    ("detector", "cells", network(nn.Conv2d(16, 5, 1)), of_boxes),
):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(len(pictures), (300, 32)):
        optimizer.zero_grad()
        loss(model(pictures[batch, 0]), batch).backward()
        optimizer.step()
    torch.onnx.export(model, pictures[0], f"{name}.onnx", input_names=["image"], output_names=[output], dynamo=False)
