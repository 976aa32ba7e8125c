"""Starts a recording, and ends it with the trace in an honest state however the program ends."""

import errno
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from tracediff.capture.hooks.clocks import skew_clocks
from tracediff.capture.hooks.guard import reason_for
from tracediff.capture.hooks.imports import ImportWatcher
from tracediff.capture.hooks.signals import hook_signals
from tracediff.capture.options import Options
from tracediff.capture.programs.environment import library_versions, machine_facts
from tracediff.capture.programs.own_rank import own_rank_info
from tracediff.capture.recorder import Recorder, installed_recorders
from tracediff.capture.results.outlets import hook_outlets
from tracediff.capture.session import Session
from tracediff.errors import TracediffError
from tracediff.streams import warn
from tracediff.text import listed
from tracediff.trace.destination import Destination, claim, warn_of_previous


@contextmanager
def open_session(path: Path, options: Options, *, force: bool) -> Iterator[Session]:
    rank_info = own_rank_info()
    if options.sketch_weights and rank_info.ranks > 1:
        raise TracediffError(
            f"the sketches of {rank_info.ranks} ranks could not be joined. Leave out "
            "--sketch-weights, or keep only some stages, with --stage."
        )
    destination = claim(path, force=force, rank_info=rank_info)
    session = Session(destination.writer, options)
    failure = None
    try:
        with session.guard:
            _start(session)
        yield session
    except BaseException as error:
        failure = _failure(error)
        raise
    finally:
        if not session.is_forked:
            _finish(session, destination, failure)


def _start(session: Session) -> None:
    session.deliver(partial(session.steps.writer.add_environment, machine_facts()))
    session.add_environment({"briefs": session.steps.keeps_briefs})
    if session.options.no_dropout:
        session.steps.writer.add_environment({"no_dropout": True})
        session.steps.writer.add_note("dropout was turned off for this recording")
    hook_signals(session.patches, session.guard)
    if session.options.skews_clocks:
        skew_clocks(session.patches)
    watcher = ImportWatcher()
    session.patches.on_undo(watcher.stop)
    if session.results.are_recorded:
        hook_outlets(session.patches, watcher, session.results)
    recorders = installed_recorders().values()
    signs = {module: sign for own in recorders for module, sign in own.children.items()}
    session.patches.on_undo(session.children.watch(signs))
    for recorder in recorders:
        unfit: list[str] = []
        for module in recorder.hooks:
            install = partial(_install, recorder, module, unfit, session)
            if sys.modules.get(module) is None:
                watcher.when_imported(module, partial(_then_spread, install, session))
            else:
                install()
    session.patches.spread()


def _install(recorder: Recorder, module: str, unfit: list[str], session: Session) -> None:
    """A program may import an old framework that it never uses, and that must not stop it."""
    if unfit:
        return  # A recorder's hooks rely on its earlier ones.
    known = len(session.frameworks)
    try:
        resolve_name(recorder.hooks[module])(session)
    except (ImportError, AttributeError) as error:
        unfit.append(module)
        problem = f"this version of {module} cannot be recorded"
        session.note(problem)
        session.half_hooked |= dict.fromkeys(session.frameworks[known:], problem)
        older = f"If it is old, or lacks a package: {recorder.how_to_install or 'upgrade it'}"
        warn(f"{problem}: {error}. {older}. If it is new, upgrade tracediff.")


def _then_spread(install: Callable[[], None], session: Session) -> None:
    with session.guard:
        install()
        session.patches.spread()


def _failure(error: BaseException) -> str | None:
    if isinstance(error, SystemExit):
        return f"the program exited with status {error.code}" if error.code else None
    if isinstance(error, KeyboardInterrupt):
        return "the program was interrupted"
    return f"the program raised {type(error).__name__}"


def _finish(session: Session, destination: Destination, failure: str | None) -> None:
    writer = destination.writer
    try:
        # Delivering also waits for whatever a framework still has on its way.
        with session.guard:
            session.finish()
            session.deliver(partial(_add_final_facts, session))
    except BaseException as late:
        with suppress(OSError):
            writer.close(_failure(late) or "the program was stopped")
        raise
    finally:
        session.patches.undo()
    if session.guard.failure is None:
        try:
            _close(session, destination, failure)
        except OSError as error:
            session.guard.failure = error
    if session.guard.failure is not None:
        _give_up(session.guard.failure, destination, can_raise=failure is None)


def _give_up(error: Exception, destination: Destination, *, can_raise: bool) -> None:
    """What the user can mend is an error, unless that would hide the program's own."""
    writer, reason = destination.writer, reason_for(error)
    with suppress(OSError):
        writer.close(f"writing failed: {reason}" if isinstance(error, OSError) else reason)
    _mention_previous(destination)
    problem = f"the trace at {writer.folder} is incomplete: {reason}."
    if isinstance(error, OSError):
        way_out = "Free some space, or record less with --steps, --stage, --include or --depth"
        problem += f" {'Record it again' if error.errno == errno.ESTALE else way_out}."
    elif not isinstance(error, TracediffError):
        problem += " That is a bug: please report it, with the output of `tracediff doctor`."
        can_raise = False
    if can_raise:
        raise TracediffError(problem) from None
    warn(problem)


def _close(session: Session, destination: Destination, failure: str | None) -> None:
    writer = destination.writer
    if failure and writer.entry_count:
        writer.close(failure)
        _mention_previous(destination)
    elif reason := _why_nothing_was_recorded(session):
        if writer.ranks == 1 or failure:
            destination.abandon()
        elif destination.complete_empty():
            warn(f"rank {writer.rank} recorded nothing: {reason}")
            return
        if not failure:
            raise TracediffError(f"nothing was recorded: {reason}")
    else:
        destination.complete()


def _add_final_facts(session: Session) -> None:
    if session.injector:
        session.injector.finish()
    facts = library_versions()
    for tensors in session.frameworks:
        facts |= tensors.environment()
    session.steps.writer.add_environment(facts)


def _mention_previous(destination: Destination) -> None:
    if destination.previous:
        warn_of_previous(destination.previous)


def _why_nothing_was_recorded(session: Session) -> str | None:
    options, paths = session.options, [path for path in session.calls.log.paths_seen if path]
    names = [*paths, *(name for _, name in session.steps.step.weights)]
    if options.include and paths and not any(map(options.keeps_path, names)):
        return (
            f"no module's path matches --include {listed(options.include)}"
            f"{' outside --exclude' if options.exclude else ''}. The paths are {listed(paths)}."
        )
    if session.steps.writer.entry_count:
        return None
    if session.steps.notes and not options.is_narrowed:
        return f"{'; '.join(session.steps.notes)}."
    if session.calls.log.paths_seen or options.is_narrowed:
        return (
            "no tensor was in the stages, steps and modules that were asked for. "
            "Check --stage, --steps and --exclude."
        )
    ran = "called no model" if session.frameworks else "imported no framework that has a recorder"
    return (
        f"the program {ran}, and logged nothing. Call the model as `model(x)` in this process, "
        "or name tensors with `tracediff.log(name, tensor)`. If it spawns workers, use "
        "`with tracediff.record(...)` in each."
    )
