"""Builds and trains the tables that the tests of files use, and reads their folder."""

import functools
import json

import numpy
import torch

from rowgrad import optim
from rowgrad.nn import Table, TableBatchedEmbedding

TABLES = {
    "user": Table(50, 7, padding_idx=3),
    "empty": Table(0, 2),
    "fixed": Table(9, 4, frozen=True),
    "item": Table(301, 16),
}
FEATURES = ["user", "fixed", "item"]
SETTINGS = {"lr": 0.1, "initial_accumulator_value": 0.5, "table_settings": {"item": {"lr": 0.3}}}
ADAGRAD = functools.partial(optim.Adagrad, **SETTINGS)


def build(path=None, tables=TABLES, **arguments):
    torch.manual_seed(1)
    return TableBatchedEmbedding(tables, FEATURES, path=path, **arguments)


def batch(step):
    generator = torch.Generator().manual_seed(step)
    ids = [torch.randint(TABLES[name].rows, (8,), generator=generator) for name in FEATURES]
    return torch.cat(ids), torch.arange(0, 25, 2)


def train(tables, steps, optimizer=None):
    for step in steps:
        tables(*batch(step)).float().square().sum().backward()
        if optimizer is not None:
            optimizer.step()
    return tables


def assert_same(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def assert_same_state(actual, expected):
    actual, expected = (each.state_dict()["state"][0] for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def manifest(path):
    return json.loads((path / "rowgrad.json").read_text())


def stored(path, name, dtype=numpy.float32):
    return torch.from_numpy(numpy.fromfile(path / manifest(path)["arrays"][name]["file"], dtype))


def names_in(path):
    return sorted(each.name for each in path.iterdir())
