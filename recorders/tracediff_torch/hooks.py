"""Everything that is hooked once torch is imported."""

import torch

from tracediff.recorder import Session, hook_saver
from tracediff_torch.arithmetic import hook_arithmetic
from tracediff_torch.compiled import CompiledEvents
from tracediff_torch.dropout import disable_dropout
from tracediff_torch.events import Player
from tracediff_torch.gradients import hook_gradients
from tracediff_torch.graph_capture import GraphCaptures
from tracediff_torch.kernels import hook_kernels
from tracediff_torch.lazy import LazyQueue
from tracediff_torch.modules import TorchModules, hook_modules
from tracediff_torch.operations import OperationWatcher
from tracediff_torch.optimizers import hook_optimizers
from tracediff_torch.precision import Products
from tracediff_torch.reductions import Reductions
from tracediff_torch.stand_ins import hook_replicas
from tracediff_torch.tensors import TorchTensors


def install(session: Session) -> None:
    products = Products(session.note)
    kind = TorchModules(products)
    session.calls.register(kind)
    player = Player(session, kind, kind.earlier_values)
    compiled = CompiledEvents(session, player)
    tensors = TorchTensors(compiled.flush, LazyQueue(session), products)
    session.add_framework(tensors)
    watcher = OperationWatcher(session, tensors)
    hook_modules(session, kind, compiled, watcher)
    hook_replicas(session)
    graphs = GraphCaptures(session, compiled, player)
    graphs.install()
    hook_kernels(session, compiled)
    hook_gradients(session, tensors, graphs.notice_backward)
    if session.ranks > 1 and torch.distributed.is_available():
        Reductions(session, tensors).install()
    hook_optimizers(session, watcher)
    hook_saver(session.patches, session.results, torch, "save", "obj", "file")
    if session.arithmetic.is_changed:
        hook_arithmetic(session, tensors)
    if session.options.no_dropout:
        disable_dropout(session)
