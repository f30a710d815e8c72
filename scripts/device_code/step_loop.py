"""Finds the loop over steps in the AMD assembly of an update's kernel, and counts in it."""

import re
from dataclasses import dataclass

STEP_DEPTH = 3  # inside the loops over tables and tasks
ACCESS = r"(?:global|buffer|flat)_{}_(\w+)"
BYTES = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}


@dataclass
class Block:
    label: str
    parent: str  # the header of its innermost loop; for a header, of the loop around its own
    depth: int  # 0 unless it is a header
    instructions: list[str]


@dataclass
class StepLoop:
    instructions: int  # all in the loop, once each, on whichever path
    vector_instructions: int
    lds_operations: int
    scalar_spills: int
    # For each path from the top to the first wait for memory, the bytes a lane of each load.
    first_loads: set[tuple[int, ...]]

    def loads_in_flight(self) -> tuple[int, int]:
        """Of 16 bytes a lane: the fewest and the most.

        Paths with none are for 16-bit rows, or take neither branch of a choice of dtype.
        """
        counts = [loads.count(16) for loads in self.first_loads]
        return min(filter(None, counts), default=0), max(counts, default=0)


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


def step_loop(code: str) -> StepLoop:
    """It is the one at its depth that stores."""
    blocks = split_blocks(code)
    parents = {block.label: block.parent for block in blocks}

    def is_in(label: str, header: str) -> bool:
        return label == header or (label != "" and is_in(parents[label], header))

    loops = []
    for top, header in enumerate(blocks):
        if header.depth != STEP_DEPTH:
            continue
        body = [
            text
            for block in blocks
            if is_in(block.label, header.label)
            for text in block.instructions
        ]
        if any(access_bytes("store", text) for text in body):
            prefixes = ("", "v_", "ds_", "v_writelane")
            total, vector, lds, spills = (sum(t.startswith(p) for t in body) for p in prefixes)
            loops.append(StepLoop(total, vector, lds, spills, first_loads(blocks, top)))
    if len(loops) != 1:
        raise ValueError(f"a kernel has {len(loops)} loops over steps, not one")
    return loops[0]
