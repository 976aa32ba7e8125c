"""python -m benchmarks.fuzz journal|archive|config [libFuzzer's options, as -max_total_time=60]

Any error but a TracediffError is a finding. Its input is saved under `build/fuzz`, beside the
corpus; pass that file to run it again.
"""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import atheris

_TARGETS = ("journal", "archive", "config")
_LIMITS = ("-timeout=20", "-rss_limit_mb=2048", "-max_len=65536")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in _TARGETS:
        sys.exit(__doc__)
    program, name, *options = sys.argv
    with atheris.instrument_imports(include=["tracediff", "tomllib", "zipfile"]):
        from tracediff.errors import TracediffError

        target = import_module(f"benchmarks.fuzz.{name}")
    corpus = Path("build", "fuzz", name, "corpus")
    corpus.mkdir(parents=True, exist_ok=True)
    fuzzed = target.Target(corpus.parent)
    for number, seed in enumerate(fuzzed.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def attempt(data: bytes) -> None:
        with suppress(TracediffError):
            fuzzed.read(data)

    inputs = [] if any(not option.startswith("-") for option in options) else [str(corpus)]
    words = [program, *_LIMITS, f"-artifact_prefix={corpus.parent}/", *options, *inputs]
    atheris.Setup(words, attempt, custom_mutator=getattr(target, "mutate", None))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
