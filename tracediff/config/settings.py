"""The whole configuration, and where it is read from."""

import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tracediff.config import tables
from tracediff.config.pair_rules import PairRule
from tracediff.config.placement_rules import PlacementRule, placement_rules
from tracediff.config.tolerances import ALL_STAGES, KEYS, ToleranceRule, tolerance_for
from tracediff.errors import TracediffError
from tracediff.text import dotted, selects, several
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import Stage

CONFIG_FILE = "tracediff.toml"
PROJECT_FILE = "pyproject.toml"
_KEYS = ("tolerances", "pair", "ignore", "stages", "mask", "placement", "strict")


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
    placements: tuple[PlacementRule, ...] = ()
    strict: bool | None = None
    found_at: Path | None = None
    """The file that was read without being named, which the report must therefore name."""

    def requires(self, entry: Entry) -> bool:
        """Whether a tensor of the reference must be compared."""
        return entry.role is Role.NAMED if self.strict is None else self.strict

    def ignores_file(self, name: str) -> bool:
        rules = (rule for rule in self.tolerances if rule.pattern and selects(rule.pattern, name))
        return any(rule.values.get("ignore") for rule in rules)

    def keeps_key(self, entry: Entry) -> bool:
        """Whether a tensor is part of a round trip, which must keep names as well as bits."""
        return entry.role is Role.NAMED and tolerance_for(self.tolerances, entry).exact


def load_config(
    path: Path | None = None, tolerances: Iterable[str] = (), strict: bool | None = None
) -> Config:
    """Read the given file, or else the nearest one, and put the other arguments over it."""
    config = _read(Path(path), required=True) if path else _nearest()
    config = config or Config()
    given = tuple(map(ToleranceRule.parse, several(tolerances)))
    strict = config.strict if strict is None else strict
    return replace(config, tolerances=config.tolerances + given, strict=strict)


def _nearest() -> Config | None:
    """The search goes upwards, and ends at a project's root."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for path in (folder / CONFIG_FILE, folder / PROJECT_FILE):
            if path.is_file():
                config = _read(path, required=False)
                return config and replace(config, found_at=Path(os.path.relpath(path)))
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
        if path.name != PROJECT_FILE and "tool" not in document:
            return _parse(document)
        section = _own_section(document)
        if section is None and (required or path.name != PROJECT_FILE):
            raise TracediffError("it has no [tool.tracediff] table.")
        return None if section is None else _parse(section)
    except TracediffError as error:
        raise TracediffError(f"in {path}: {error}") from None


def _own_section(document: Mapping[str, Any]) -> Any:
    tools = tables.table(document.get("tool", {}), "[tool]")
    section = next((body for name, body in tools.items() if name.lower() == "tracediff"), None)
    if section is not None and (strays := [k for k in document if tables.spelling(k) in _KEYS]):
        raise TracediffError(f"`{strays[0]}` is outside [tool.tracediff]. Move it there.")
    return section


def _parse(document: Any) -> Config:
    given = tables.table(document, "the config", _KEYS)
    ignored = (tables.text(item, "`ignore`") for item in tables.as_list(given.get("ignore", [])))
    stages = tables.nested(tables.table(given.get("stages", {}), "[stages]"))
    return Config(
        tolerances=(
            *_tolerance_rules(given.get("tolerances", {})),
            *(ToleranceRule.of(ALL_STAGES, pattern, {"ignore": True}) for pattern in ignored),
        ),
        pairs=tuple(map(PairRule.of, tables.as_list(given.get("pair", [])))),
        stages={
            dotted(prefix, pattern): Stage.parse(stage)
            for prefix, values in stages
            for pattern, stage in values.items()
        },
        mask=_mask_rule(given.get("mask", {})),
        placements=tuple(placement_rules(given.get("placement", {}))),
        strict=tables.flag(given["strict"], "`strict`") if "strict" in given else None,
    )


def _tolerance_rules(section: Any) -> Iterator[ToleranceRule]:
    for stage, body in tables.table(section, "[tolerances]").items():
        if tables.spelling(stage) in KEYS:
            raise TracediffError(f"{stage} needs a stage. Put it under [tolerances.{ALL_STAGES}].")
        for pattern, values in tables.nested(tables.table(body, f"[tolerances.{stage}]")):
            rule = ToleranceRule.of(stage, pattern, values)  # Checks the stage of an empty one too.
            if values:
                yield rule


def _mask_rule(section: Any) -> MaskRule:
    if isinstance(section, bool | str):
        return MaskRule(enabled=tables.flag(section, "`mask`"))
    given = tables.table(section, "[mask]", ("tensor", "lengths", "padding"))
    if "tensor" in given and "lengths" in given:
        raise TracediffError("[mask] gives both `tensor` and `lengths`. Keep one.")
    padding = str(given.get("padding", "right")).strip().lower()
    if padding not in ("left", "right"):
        raise TracediffError(f'`padding` in [mask] must be "left" or "right", not {padding!r}.')
    listed = tables.as_list(given.get("lengths", []))
    lengths = [tables.whole_number(length, "each of `lengths` in [mask]") for length in listed]
    return MaskRule(
        tensor=tables.text(given["tensor"], "`tensor` in [mask]") if "tensor" in given else None,
        lengths=tuple(lengths) or None,
        left=padding == "left",
    )
