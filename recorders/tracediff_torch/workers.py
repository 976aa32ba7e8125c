"""The processes of a distributed run: starting them under torchrun, and telling them apart."""

from collections.abc import Sequence

from torch import distributed

from tracediff.recorder import TracediffError, check_script, warn


def own_rank() -> tuple[int, int] | None:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def start(arguments: Sequence[str], recording: Sequence[str]) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    given = run.parse_args(list(arguments))
    if given.no_python:
        raise TracediffError(
            "with --no-python the workers are not known to be Python. "
            "Put `tracediff record` in the command that they run."
        )
    if not given.module:
        check_script(given.training_script)
    program = [*(["-m"] if given.module else []), given.training_script]
    given.training_script_args = [*recording, *program, *given.training_script_args]
    given.training_script, given.module, given.run_path = "tracediff", True, False
    try:
        run.run(given)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        warn(f"rank {rank} ended with status {failure.exitcode}.")
        return max(int(failure.exitcode), 1)
    return 0
