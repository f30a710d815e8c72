"""What the references for Python and C++ have in common."""

from dataclasses import dataclass, field


@dataclass
class Reference:
    """The pages in reStructuredText by name, and whether each public name is documented."""

    pages: dict[str, str] = field(default_factory=dict)
    names: list[tuple[str, bool]] = field(default_factory=list)

    def add_page(self, name: str, title: str) -> None:
        self.pages[name] = f"{title}\n{'=' * len(title)}\n"

    def add_directive(
        self, page: str, name: str, target: str, *options: str, depth: int = 0
    ) -> None:
        """Appends a Sphinx directive to a page. With a depth of 1, it nests in the one before."""
        lines = [f".. {name}:: {target}", *(f"   {option}" for option in options)]
        self.pages[page] += "\n" + "".join(f"{'   ' * depth}{line}\n" for line in lines)

    def problems(self) -> list[str]:
        return [f"{name} is public, but not documented" for name, is_so in self.names if not is_so]
