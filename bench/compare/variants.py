"""The workloads of variants.ini, which has what the standard ones leave out."""

import configparser
from pathlib import Path

from kit.workloads import Workload, workloads_of


def variants(scale: float = 1) -> list[tuple[Workload, list[str]]]:
    """Each workload comes with the names of its cases."""
    parser = configparser.ConfigParser()
    parser.read(Path(__file__).with_name("variants.ini"))
    found = []
    for workload in workloads_of(parser, scale, "cpu"):
        section = parser[workload.name]
        weighted = workload._replace(is_weighted=section.getboolean("weighted", False))
        found.append((weighted, section["cases"].split()))
    return found
