"""Finds the loops over tasks in the AMD assembly of an update's kernel, and counts in them."""

import re
from dataclasses import dataclass

TASK_DEPTH = 2  # inside the loop over tables
ACCESS = r"(?:global|buffer|flat)_{}_(\w+)"
BYTES = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}


@dataclass
class Block:
    label: str
    parent: str  # the header of its innermost loop; for a header, of the loop around its own
    depth: int  # 0 unless it is a header
    instructions: list[str]


@dataclass
class TaskLoop:
    instructions: int  # all in the loop, once each, on whichever path
    lds_operations: int
    store_bytes: int  # of its widest store, a lane
    # For each path from the top to the first wait for memory, the bytes a lane of each load.
    first_loads: set[tuple[int, ...]]

    def loads_in_flight(self) -> tuple[int, int]:
        """The fewest and the most."""
        counts = [len(loads) for loads in self.first_loads]
        return min(counts), max(counts)


def split_blocks(code: str) -> list[Block]:
    """Clang's comments say which loop each block is in."""
    blocks = []
    for text in re.split(r"^(?=\.LBB\w+:|; %bb\.\d+:)", code, flags=re.M)[1:]:
        parents = re.findall(r"(?:in Loop: Header=|Parent Loop )(\w+)", text)
        header = re.search(r"Loop Header: Depth=(\d+)", text)
        blocks.append(
            Block(
                label=text.partition(":")[0].removeprefix(".L"),
                parent=parents[-1] if parents else "",
                depth=int(header[1]) if header else 0,
                instructions=re.findall(r"^\t([a-z][^;\n]*)", text, flags=re.M),
            )
        )
    return blocks


def access_bytes(kind: str, instruction: str) -> int:
    match = re.match(ACCESS.format(kind), instruction)
    return BYTES.get(match[1], 2) if match else 0


def first_loads(blocks: list[Block], top: int) -> set[tuple[int, ...]]:
    numbers = {block.label: number for number, block in enumerate(blocks)}
    found: set[tuple[int, ...]] = set()
    pending: list[tuple[int, tuple[int, ...]]] = [(top, ())]
    seen = set()
    while pending:
        number, loads = state = pending.pop()
        if state in seen or number == len(blocks):
            continue
        seen.add(state)
        for instruction in blocks[number].instructions:
            if size := access_bytes("load", instruction):
                loads += (size,)
            elif "vmcnt" in instruction and loads:
                found.add(loads)
                break
            elif branch := re.match(r"s_c?branch\w* \.L(\w+)", instruction):
                if numbers[branch[1]] != top:
                    pending.append((numbers[branch[1]], loads))
                if instruction.startswith("s_branch"):
                    break
        else:
            if number + 1 != top:
                pending.append((number + 1, loads))
    return found


def task_loops(code: str) -> list[TaskLoop]:
    """Those that store, in the order of their widest store."""
    blocks = split_blocks(code)
    parents = {block.label: block.parent for block in blocks}

    def is_in(label: str, header: str) -> bool:
        return label == header or (label != "" and is_in(parents[label], header))

    loops = []
    for top, header in enumerate(blocks):
        if header.depth != TASK_DEPTH:
            continue
        body = [
            text
            for block in blocks
            if is_in(block.label, header.label)
            for text in block.instructions
        ]
        if widest := max(access_bytes("store", text) for text in body):
            lds = sum(text.startswith("ds_") for text in body)
            loops.append(TaskLoop(len(body), lds, widest, first_loads(blocks, top)))
    return sorted(loops, key=lambda loop: loop.store_bytes)
