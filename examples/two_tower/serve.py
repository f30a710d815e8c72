"""Recommends items from an exported model. It needs numpy, and onnxruntime or torch."""

import argparse
import json
import sys
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

HISTORY = 16  # the items that the model sees
PADDING = 0  # the id of no item
CATALOGUE = "catalogue.json"
MODELS = {"onnx": "model.onnx", "torch": "model.pt2"}  # by runtime

Array = NDArray[Any]
Towers = Callable[[Array, Array, Array], Sequence[Array]]  # TwoTower.forward
Scorer = Callable[[list[int], list[list[int]]], Array]  # users and histories to [users, items]


class Catalogue(NamedTuple):
    users: list[str]  # by id
    items: list[str]
    histories: list[list[int]]  # of each user, oldest first


def plain_name(text: str) -> str:
    """One spelling for names that look the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def load_towers(folder: Path) -> Towers:
    if (path := folder / MODELS["onnx"]).exists():
        import onnxruntime  # type: ignore[import-untyped]

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        return lambda *ids: session.run(None, dict(zip(names, ids, strict=True)))
    import torch

    return towers_of(torch.export.load(folder / MODELS["torch"]).module())


def towers_of(module: Any) -> Towers:
    import torch

    return lambda *ids: [each.detach().numpy() for each in module(*map(torch.from_numpy, ids))]


def scorer_of(towers: Towers, items: int) -> Scorer:
    """The items' vectors are made once. A large catalogue would put them in a search index."""
    nothing = np.full(1, PADDING)
    _, vectors = towers(nothing, np.full((1, HISTORY), PADDING), np.arange(items))

    def score(users: list[int], histories: list[list[int]]) -> Array:
        padded = [([PADDING] * HISTORY + each)[-HISTORY:] for each in histories]
        queries, _ = towers(np.array(users), np.array(padded), nothing)
        scores: Array = queries @ vectors.T
        return scores

    return score


def best_unseen(scores: Array, history: list[int], count: int) -> list[int]:
    unseen = np.delete(np.arange(len(scores)), [PADDING, *history])
    if len(unseen) > count:
        unseen = unseen[np.argpartition(-scores[unseen], count)[:count]]
    return sorted(unseen.tolist(), key=lambda item: -scores[item])


def answer(score: Scorer, catalogue: Catalogue, name: str, count: int = 10) -> str:
    if (name := plain_name(name)) not in catalogue.users:
        raise LookupError(f"there is no user {name!r}; the first is {catalogue.users[0]!r}")
    user = catalogue.users.index(name)
    history = catalogue.histories[user]
    best = best_unseen(score([user], [history])[0], history, count)
    return f"for {name!r}: {', '.join(catalogue.items[item] for item in best)}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.two_tower.serve", description=__doc__)
    parser.add_argument("folder", type=Path, help="the --out of a training run")
    parser.add_argument("users", nargs="+", metavar="user")
    options = parser.parse_args(arguments)
    try:
        catalogue = Catalogue(**json.loads((options.folder / CATALOGUE).read_text()))
        score = scorer_of(load_towers(options.folder), len(catalogue.items))
        for name in options.users:
            print(answer(score, catalogue, name))
    except (LookupError, OSError) as error:
        sys.exit(f"two_tower: {error}")


if __name__ == "__main__":
    main()
