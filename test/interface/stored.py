"""The checkpoints in stored/, which stand for those that users of earlier releases hold.

Each is a short training run that was saved half way. Its zip file has the checkpoint, and beside it
`expected.json`, with a hash of every tensor when it was saved and at the end of the unbroken run.
Later releases may save more, so only what that file names is compared.

The runs are described in stored_modules.py, stored_dtensor.py and stored_torchrec.py. A stored run
depends on its description and on the inputs below, so to cover something new, add a run.
"""

import hashlib
import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

from checkpoint import flattened
from listing import FOLDER, ROOT

sys.path.append(str(ROOT / "test/python"))
import ranks

STORED = FOLDER / "stored"
BEFORE, AFTER = range(3), range(3, 6)
ROWS, WIDTH, SAMPLES, BAG = 23, 4, 4, 2
# A relative path, since torch.distributed.checkpoint writes its folder's name into the files.
CHECKPOINT = "checkpoint"


class Run:
    """One way to train and save. On several ranks, each of them calls every method."""

    saved_on = 0  # How many ranks saved it, or 0 if it has no process group.
    also_opens_on = ()
    also_resumes_on = ()

    def build(self, is_opening):
        """When it is opening, any setting that the checkpoint holds gets another value."""
        raise NotImplementedError

    def train(self, step):
        """Returns the output, if its bits are promised."""
        raise NotImplementedError

    def save(self):
        raise NotImplementedError

    def load(self):
        raise NotImplementedError

    def contents(self):
        """All that a checkpoint must keep, as nested dicts and lists of whole tensors."""
        raise NotImplementedError

    def close(self):
        pass


def numbers(step, count, limit):
    """They look random, but depend on no library's generator."""
    stream = hashlib.shake_128(bytes([step, limit])).digest(count)
    return torch.tensor([*stream]) % limit


def ids_at(step):
    """Low ids are the most frequent, so that LRU and LFU evict different rows."""
    first, second = numbers(step, 2 * SAMPLES * BAG, ROWS).view(2, SAMPLES, BAG)
    return torch.minimum(first, second)


def keys_at(step):
    """They are spread over all of int64."""
    keys = [(each + 1) * 0x9E3779B97F4A7C15 % 2**64 - 2**63 for each in range(ROWS)]
    return torch.tensor(keys)[ids_at(step)]


def gradient_at(step, width=WIDTH):
    """Eighths add up exactly in any order, so the number of ranks does not change their sums."""
    return (numbers(step, SAMPLES * width, 31).view(SAMPLES, width) - 15) / 8


def digest(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    data = bytes(value.detach().contiguous().flatten().view(torch.uint8).tolist())
    return f"{value.dtype} {[*value.shape]} {hashlib.sha256(data).hexdigest()[:16]}"


def digests(contents):
    return {path: digest(value) for path, value in flattened(contents).items()}


def finish(run):
    """The digests of where the run stands, and of where it stands after the remaining steps."""
    opened = digests(run.contents())
    outputs = [run.train(step) for step in AFTER]
    resumed = digests({"contents": run.contents(), "outputs": outputs})
    run.close()
    return {"opened": opened, "resumed": resumed}


def save_and_finish(run):
    torch.manual_seed(1)
    run.build(is_opening=False)
    for step in BEFORE:
        run.train(step)
    run.save()
    return finish(run)


def load_and_finish(run):
    torch.manual_seed(99)
    run.build(is_opening=True)
    run.load()
    return finish(run)


def in_folder(folder, function, run):
    before = os.getcwd()
    os.chdir(folder)
    try:
        return function(run)
    finally:
        os.chdir(before)


def on_ranks(world_size, folder, function, run):
    if world_size == 0:
        return in_folder(folder, function, run)
    first, *others = ranks.run(world_size, in_folder, folder, function, run)
    assert all(each == first for each in others), "the ranks disagree"
    return first


def replay(name, run, world_size):
    """Opens a stored run and trains on. Returns the found and the recorded digests."""
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(STORED / f"{name}.zip") as file:
        file.extractall(folder)
        expected = json.loads(file.read("expected.json"))
        return on_ranks(world_size, folder, load_and_finish, run), expected


def store(name, run):
    with tempfile.TemporaryDirectory() as folder:
        expected = on_ranks(run.saved_on, folder, save_and_finish, run)
        Path(folder, "expected.json").write_text(json.dumps(expected, indent=1))
        # Mode "x" refuses a file that exists.
        with zipfile.ZipFile(STORED / f"{name}.zip", "x") as file:
            for path in filter(Path.is_file, sorted(Path(folder).rglob("*"))):
                member = zipfile.ZipInfo(str(path.relative_to(folder)))
                file.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)


def add_new_runs(*descriptions):
    """Each argument is a dict of runs by name. Those that are stored already are left alone."""
    runs = {name: run for each in descriptions for name, run in each.items()}
    new = [name for name in runs if not (STORED / f"{name}.zip").exists()]
    for name in new:
        store(name, runs[name])
    return new
