"""Copies of a value that have been saved and loaded again."""

import io
import pickle

import torch


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_a_pickle(value):
    return pickle.loads(pickle.dumps(value))
