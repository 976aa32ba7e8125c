"""The whole configuration, and where it is read from."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tracediff.config import tables
from tracediff.config.pair_rules import PairRule
from tracediff.config.tolerances import ALL_STAGES, KEYS, ToleranceRule
from tracediff.errors import TracediffError
from tracediff.trace.stages import Stage

CONFIG_FILE = "tracediff.toml"
PROJECT_FILE = "pyproject.toml"
_KEYS = ("tolerances", "pair", "ignore", "stages", "mask", "strict")


@dataclass(frozen=True)
class MaskRule:
    """Where the padding is, if it cannot be seen from a recorded attention mask."""

    enabled: bool = True
    tensor: str | None = None
    """A recorded tensor that is nonzero at real positions."""
    lengths: tuple[int, ...] | None = None
    left: bool = False


@dataclass(frozen=True)
class Config:
    tolerances: tuple[ToleranceRule, ...] = ()
    pairs: tuple[PairRule, ...] = ()
    stages: Mapping[str, Stage] = field(default_factory=dict)
    """The stage of the hand-named tensors that match each pattern."""
    mask: MaskRule = MaskRule()
    strict: bool | None = None
    source: Path | None = None


def load_config(
    path: Path | None = None, tolerances: Iterable[str] = (), strict: bool | None = None
) -> Config:
    """Read the given file, or else the nearest one, and put the other arguments over it."""
    config = _read(path, required=True) if path else _nearest()
    config = config or Config()
    given = tuple(map(ToleranceRule.parse, tolerances))
    strict = config.strict if strict is None else strict
    return replace(config, tolerances=config.tolerances + given, strict=strict)


def _nearest() -> Config | None:
    """The search goes upwards, and ends at a project's root."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for path in (folder / CONFIG_FILE, folder / PROJECT_FILE):
            if path.is_file():
                return _read(path, required=False)
        if (folder / ".git").exists():
            break
    return None


def _read(path: Path, *, required: bool) -> Config | None:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise TracediffError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise TracediffError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise TracediffError(f"{path} is not valid TOML: {error}.") from None
    try:
        if path.name == PROJECT_FILE or "tool" in document:
            section = tables.table(document.get("tool", {}), "[tool]").get("tracediff")
            if section is None and required:
                raise TracediffError("it has no [tool.tracediff] table.")
            return None if section is None else _parse(section, path)
        return _parse(document, path)
    except TracediffError as error:
        raise TracediffError(f"in {path}: {error}") from None


def _parse(document: Any, path: Path) -> Config:
    given = tables.table(document, "the config", _KEYS)
    ignored = (tables.text(item, "`ignore`") for item in tables.several(given.get("ignore", [])))
    stages = tables.table(given.get("stages", {}), "[stages]")
    return Config(
        tolerances=(
            *_tolerance_rules(given.get("tolerances", {})),
            *(ToleranceRule.of(ALL_STAGES, pattern, {"ignore": True}) for pattern in ignored),
        ),
        pairs=tuple(map(PairRule.of, tables.several(given.get("pair", [])))),
        stages={pattern: Stage.parse(stage) for pattern, stage in stages.items()},
        mask=_mask_rule(given.get("mask", {})),
        strict=tables.flag(given["strict"], "`strict`") if "strict" in given else None,
        source=path,
    )


def _tolerance_rules(section: Any) -> Iterator[ToleranceRule]:
    for stage, body in tables.table(section, "[tolerances]").items():
        if stage in KEYS:
            raise TracediffError(f"{stage} needs a stage. Put it under [tolerances.{ALL_STAGES}].")
        values = tables.table(body, f"[tolerances.{stage}]")
        patterns = {key: values.pop(key) for key in list(values) if isinstance(values[key], dict)}
        stage_rule = ToleranceRule.of(stage, None, values)
        if values:
            yield stage_rule
        for pattern, overrides in patterns.items():
            yield ToleranceRule.of(stage, pattern, overrides)


def _mask_rule(section: Any) -> MaskRule:
    if isinstance(section, bool | str):
        return MaskRule(enabled=tables.flag(section, "`mask`"))
    given = tables.table(section, "[mask]", ("tensor", "lengths", "padding"))
    if "tensor" in given and "lengths" in given:
        raise TracediffError("[mask] gives both `tensor` and `lengths`. Keep one.")
    padding = str(given.get("padding", "right")).lower()
    if padding not in ("left", "right"):
        raise TracediffError(f'`padding` in [mask] must be "left" or "right", not {padding!r}.')
    lengths = [int(tables.number(n, "a length")) for n in tables.several(given.get("lengths", []))]
    return MaskRule(
        tensor=tables.text(given["tensor"], "`tensor` in [mask]") if "tensor" in given else None,
        lengths=tuple(lengths) or None,
        left=padding == "left",
    )
