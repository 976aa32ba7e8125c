"""Any bytes as a config file, whose rules are then applied to real names."""

import re
from pathlib import Path

from benchmarks.fuzz.sample import sample_archive
from tracediff.config.settings import load_config
from tracediff.config.tolerances import tolerance_for
from tracediff.trace import opening

_MANUAL = Path(__file__).parents[2] / "docs"


class Target:
    def __init__(self, folder: Path) -> None:
        pages = b"".join(page.read_bytes() for page in sorted(_MANUAL.glob("*.md")))
        self.seeds = re.findall(rb"```toml\n(.*?)```", pages, re.DOTALL)
        self._path = folder / "tracediff.toml"
        self._entries = opening.open(sample_archive(folder)).entries[:8]

    def read(self, data: bytes) -> None:
        self._path.write_bytes(data)
        config = load_config(self._path)
        for entry in self._entries:
            tolerance_for(config.tolerances, entry)
        for rule in config.pairs:
            rule.counterpart(re.sub(r"\*|\{.*?\}", "12", rule.reference))
