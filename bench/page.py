"""Shows the tables as they are made, and keeps them for docs/performance.md."""

import re
import shutil
import sys
from pathlib import Path

from measure import HERE, BenchmarkError

DOCS = HERE.parent / "docs"
CHART = "performance.svg"
BLOCK = re.compile(r"(<!-- bench: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def show_status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


class Page:
    def __init__(self, folder: Path | None) -> None:
        """Replaces the report in `folder`. With none, nothing is kept."""
        self.folder = folder
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()

    def add(self, name: str, markdown: str) -> None:
        """`name` is that of a block in docs/performance.md."""
        show_status("")
        print(markdown, end="\n\n", flush=True)
        self.keep(f"{name}.md", markdown)

    def add_chart(self, svg: str) -> None:
        self.keep(CHART, svg)

    def keep(self, file: str, text: str) -> None:
        if self.folder:
            (self.folder / file).write_text(text + "\n", encoding="utf-8")

    @staticmethod
    def update_docs(folder: Path) -> None:
        """Replaces each block that the report in `folder` has, and names the others."""
        if not folder.is_dir():
            raise BenchmarkError(f"there is no report in {folder}; run ./dev bench first")

        def refreshed(block: re.Match[str]) -> str:
            file = folder / f"{block[2]}.md"
            if not file.exists():
                print(f"bench: the last run has no table {block[2]!r}", file=sys.stderr)
                return block[0]
            return f"{block[1]}\n{file.read_text(encoding='utf-8')}\n{block[3]}"

        page = DOCS / "performance.md"
        page.write_text(BLOCK.sub(refreshed, page.read_text(encoding="utf-8")), encoding="utf-8")
        if (folder / CHART).exists():
            shutil.copy(folder / CHART, DOCS)
