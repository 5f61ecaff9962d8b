"""Lowering: runs the fake model on one microbatch and returns what it did as a graph."""

import contextlib
import functools
import gc
import inspect
import logging
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler.errors import LoweringError, StagecutError, Unsupported
from stagecut.compiler.graph.nodes import Context, NodeInfo, info, set_info, specs
from stagecut.compiler.graph.switches import modes_restorer
from stagecut.compiler.hardware.machines import Machine
from stagecut.compiler.hardware.presets import MACHINES
from stagecut.compiler.lowering.backward_sharing import learn_from_backward, learn_from_hooks
from stagecut.compiler.lowering.calls import CallRecorder, returns_values
from stagecut.compiler.lowering.expressions import Expression, Guard, answer
from stagecut.compiler.lowering.fake_model import FakeModel
from stagecut.compiler.lowering.feedback import learn_from_feedback
from stagecut.compiler.lowering.functions import FunctionWatcher
from stagecut.compiler.lowering.hooks import HookRecorder, HooksMisjudged, hooks_on
from stagecut.compiler.lowering.irreversible import refuse_irreversible
from stagecut.compiler.lowering.modules import ModuleRecorder
from stagecut.compiler.lowering.operations import OperationRecorder
from stagecut.compiler.lowering.readers import Readers
from stagecut.compiler.lowering.repetition import Repetition
from stagecut.compiler.lowering.script import RESULT, BackwardCode, Lessons, Script
from stagecut.compiler.lowering.shared_arrays import forbid_shared_arrays, forbid_written_arrays
from stagecut.compiler.lowering.shared_caches import SharedCaches
from stagecut.compiler.lowering.sharing import Sharing
from stagecut.compiler.lowering.targets import Targets
from stagecut.compiler.lowering.tensor_state import forbid_early_reads
from stagecut.compiler.lowering.trace import Trace
from stagecut.compiler.model.objective import (
    LOSS,
    Objective,
    checked_metrics,
    loss_and_metrics,
    own_loss,
    why_no_loss,
)
from stagecut.compiler.model.packing import bounds_in, lengths_in
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.compiler.model.skeleton import Skeleton
from stagecut.compiler.private.dispatch import FAKE_TENSOR_LOGGER, no_torch_function
from stagecut.compiler.private.modules import BUFFERS, backward_hooks, forward_hooks, forward_pre_hooks
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.signals import signals_deferred
from stagecut.compiler.rng import forked_torch_rng
from stagecut.compiler.structure import Branch, flatten, layout_key, renumbered, tensors_in, unflatten

_MAX_REAL_RUN_PARAMETERS = 2**30


@dataclass(frozen=True)
class Setting:
    """Everything but the microbatch that decides what lowering records."""

    skeleton: Skeleton
    objective: Objective
    device: torch.device
    #: Parameters that compute in another dtype than they are stored in.
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    #: Modules that must stay leaves, with the reason.
    whole: Mapping[str, str] = field(default_factory=dict)
    #: Classes that turned out to need real tensors, with the reason. Lowering adds to it.
    real: dict[type, str] = field(default_factory=dict)
    #: The device that kernels are priced for, which this machine need not have.
    priced_for: Machine = MACHINES["cpu"]
    #: Whether lowering may still add to `skeleton.moved`.
    moves_attributes: bool = False
    lessons: Lessons = field(default_factory=Lessons)
    #: What shape inference has found for single operations, by their signatures.
    traced: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Lowered:
    #: The batch's tensors, a call of the model, the loss, and as output (loss, the model's tensors).
    graph: fx.Graph
    output_layout: Any
    context: Context
    guards: tuple[Guard, ...]
    experts: tuple[ExpertLayer, ...]
    #: Why there is no loss, if there is none.
    no_loss: str | None
    #: Of the mean cross-entropy that the loss takes, if any.
    targets: Targets | None
    script: Script
    #: What a step with a loss reports, by name.
    metrics: Mapping[str, fx.Node] = field(default_factory=dict)


class Session:
    """A fake model, and the recorders that watch it."""

    def __init__(self, setting: Setting, batch: list[torch.Tensor]) -> None:
        self.setting, skeleton = setting, setting.skeleton
        self.fake_model = FakeModel(
            skeleton,
            setting.device,
            setting.dtypes,
            lambda: self.trace.forbid_reuse(),
            lambda *assignment: self.modules.assignments.record(*assignment),
        )
        self.trace: Trace = Trace(self.fake_model, batch, setting.priced_for, setting.whole, setting.lessons)
        self.calls = CallRecorder(self.trace)
        with self.fake_model.worn():
            self.modules: ModuleRecorder = ModuleRecorder(
                self.calls, setting.objective.conventions, setting.real
            )
            self.hooks = HookRecorder(self.calls)
        self.backward_hooks = [
            BackwardCode(hook, [each]) for each in skeleton.modules.values() for hook in backward_hooks(each)
        ]
        for parameter in skeleton.model.parameters():
            self.backward_hooks += map(BackwardCode, hooks_on(parameter))
        #: How the host gets the value of each buffer and tensor attribute.
        self.state_expressions: dict[str, Expression] = {}
        for name in self.fake_model.state.keys() - skeleton.parameters.keys() - setting.lessons.changing:
            path, _, attribute = name.rpartition(".")
            attributes = vars(skeleton.modules[path])
            if not _live_tensor(attributes, attribute).is_meta:
                self.state_expressions[name] = Expression.of(
                    functools.partial(_host_value, attributes, attribute), varies=True
                )
                self.state_expressions[name].state = frozenset({name})
                self.trace.set_expression(self.fake_model.state[name], self.state_expressions[name])

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Within it the model is the fake model. Afterwards all that its Python has changed is as before."""
        journal, skeleton = self.trace.scribe.journal, self.setting.skeleton
        # A hook's handle removes it from the model's own table, not the fake model's.
        for module in skeleton.modules.values():
            for hooks in filter(None, (forward_hooks(module), forward_pre_hooks(module))):
                journal.watch_hooks(hooks)
        with signals_deferred(), self.fake_model.worn():
            try:
                for cache in skeleton.authors.caches:
                    journal.watch(cache)
                yield
            finally:
                journal.undo()
                self.trace.scribe.output.close()

    @functools.cached_property
    def watcher(self) -> FunctionWatcher:
        """Making one walks the model, and shape inference records once for each node."""
        return FunctionWatcher(self.calls, self.setting.objective.conventions)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        trace, watcher, restore_modes = self.trace, self.watcher, modes_restorer()
        with (
            forked_torch_rng(self.setting.device),
            collector_paused(),
            _kernel_failures_unlogged(),
            _uncompiled(),
            torch.autograd.graph.saved_tensors_hooks(self._count_saved, lambda packed: packed),
            self.fake_model.fake_mode,
            trace.observer,
            OperationRecorder(trace, self.calls.arrays),
            watcher.watching(),
        ):
            try:
                yield
            except BaseException:
                with no_torch_function():
                    restore_modes()
                raise
            finally:
                if trace.refusal:
                    raise trace.refusal

    def _count_saved(self, tensor: torch.Tensor) -> torch.Tensor | None:
        with no_torch_function():
            self.trace.observer.count_saved(tensor)
            return tensor.detach() if self.trace.running_for_real else None


def lower(setting: Setting, microbatch: Any, with_loss: bool = True) -> Lowered:
    earlier: Repetition | None = None
    while True:
        session, known = Session(setting, tensors_in(microbatch)), setting.lessons.size()
        try:
            with session.entered():
                with session.hooks.judged():
                    lowered = _record(session, microbatch, with_loss)
                repetition = session.watcher.repetition
                if earlier:
                    earlier.require_same(lowered.script)
                _study_effects(session, lowered, microbatch, with_loss)
                learn_from_feedback(lowered.script, setting.lessons)
        except HooksMisjudged:
            continue
        except Unsupported:
            raise
        except Exception as error:
            if not _move_attributes(session):
                _prepare_retry(session, error)
        else:
            if not _move_attributes(session) and setting.lessons.size() == known:
                if earlier := repetition if repetition.is_due() else None:
                    continue
                _show_loss(session, microbatch, with_loss and bool(lowered.no_loss))
                return lowered
        finally:
            session.trace.expire()


def _study_effects(session: Session, lowered: Lowered, microbatch: Any, with_loss: bool) -> None:
    """Adds to the lessons what follows from the state that this run has changed."""
    trace, modules, lessons = session.trace, session.modules, session.setting.lessons
    known, journal = lessons.size(), trace.scribe.journal
    written = {name for node in lowered.graph.nodes for name in info(node).effects.state}
    aliases = session.fake_model.aliases
    written = {each for name in written for each in aliases.get(name, [name])} | lessons.contested
    session.watcher.checkpoints.learn()
    modules.assignments.learn()
    trace.carried.learn(lowered.script)
    lessons.changing |= {name for name in written if session.state_expressions.get(name) in trace.known}
    lessons.changing |= written & trace.tables
    forbid_shared_arrays(trace, written)
    forbid_written_arrays(trace)
    trace.scribe.local_objects.learn(lowered.script)
    trace.scribe.containers.learn(lessons)
    lowered.script.aliases = aliases
    lowered.script.containers = journal.containers()
    lowered.script.in_backward += session.backward_hooks
    forbid_early_reads(lowered.script, written)
    learn_from_backward(lowered.script, lessons)
    learn_from_hooks(lowered.script, lessons)
    refuse_irreversible(lowered.script)
    SharedCaches(
        lowered.script, Readers(lowered.script, journal), session.setting.skeleton
    ).learn_from_buffers()
    has_changes = any(line.call.changes for line in lowered.script.calls())
    if lessons.size() != known or not (modules.keeps_values or has_changes):
        return
    sites = frozenset(line.site for line in lowered.script.lines)
    if sites in lessons.studied and not has_changes:
        return
    # Only a second run shows whether what the first one kept is read again.
    opaque = modules.opaque
    created = journal.watch_gains(each for line in lowered.script.calls() for each in line.call.changes)
    modules.restart()
    again = _record(session, microbatch, with_loss)
    lessons.whole |= {path: reason for path, reason in modules.opaque.items() if path not in opaque}
    refuse_irreversible(again.script)
    if lessons.size() == known:
        sharing = Sharing(lowered.script, again.script, trace.scribe, session.setting.skeleton, created)
        sharing.learn(functools.partial(_record_without, session, microbatch, with_loss))
        lessons.studied.add(sites)


def _record_without(
    session: Session, microbatch: Any, with_loss: bool, changes: list[Change]
) -> Script | None:
    """A run in which each call finds these changes undone, as on a rank of its own. None if it fails."""
    scribe = session.trace.scribe
    scribe.forgotten = changes
    scribe.forget()
    session.modules.restart()
    try:
        return _record(session, microbatch, with_loss).script
    except Exception:
        return None
    finally:
        scribe.forgotten = []


def _move_attributes(session: Session) -> bool:
    """Says whether any tensor attribute is new on the device, which outdates the recording."""
    moved = session.setting.skeleton.moved
    new = session.trace.attributes.to_move() - moved if session.setting.moves_attributes else set()
    moved |= new
    return bool(new)


def _show_loss(session: Session, microbatch: Any, lacks_loss: bool) -> None:
    """Lets the conventions learn which labels count from what the loss did with them."""
    setting = session.setting
    conventions = setting.objective.conventions
    if session.trace.targets:
        expression, ignored = session.trace.targets[0].labels, session.trace.targets[0].ignored
        conventions.study_loss(
            setting.objective.by_name(setting.skeleton.model, microbatch),
            lambda batch: int((expression.evaluate(tensors_in(batch), {}) != ignored).sum()),
        )
    elif lacks_loss and (example := conventions.example_for_loss(setting.skeleton.model)):
        with contextlib.suppress(LoweringError):
            apart = replace(setting, real=dict(setting.real), moves_attributes=False, lessons=Lessons())
            lower(apart, example, with_loss=False)


def _record(session: Session, microbatch: Any, with_loss: bool) -> Lowered:
    trace, objective = session.trace, session.setting.objective
    trace.restart()
    tensors, layout = flatten(microbatch)
    bounds, lengths = bounds_in(microbatch), lengths_in(microbatch)
    fakes = []
    for index, (tensor, name) in enumerate(zip(tensors, _input_names(microbatch), strict=True)):
        fakes.append(fake := session.fake_model.fake(tensor.shape, tensor.dtype, on_host=index in lengths))
        expression = None if tensor.is_meta else Expression(None, index=index, uses_batch=True)
        trace.set_expression(fake, expression)
        if index in bounds:
            trace.tracked(fake).dynamic = (Guard(expression, answer(tensor)) if expression else None,)
        trace.add_placeholder(fake, name)
    scribe, fake_batch = trace.scribe, unflatten(layout, fakes)
    scribe.script.batch, scribe.script.with_loss = tuple(map(scribe.role, fakes)), with_loss
    scribe.journal.watch_batch(fake_batch)
    args, kwargs = objective.forward_arguments(session.setting.skeleton.model, fake_batch)
    no_loss = objective.missing_loss_keys(microbatch)
    with session.recording():
        output = session.fake_model.modules[""](*args, **kwargs)
        loss, targets = own_loss(output) if objective.loss is None else None, _first_mean(trace.targets)
        with trace.paused():
            results, output_layout = flatten(output)  # Before `loss=`, which may edit it.
        returned, measured, metrics = loss, None, dict[str, torch.Tensor]()
        if objective.loss is not None and with_loss and not no_loss:
            returned, targets = _record_users(session, "loss=", objective.loss, output, fake_batch)
            with trace.paused():
                loss, metrics = loss_and_metrics(returned)
        if objective.metrics is not None and with_loss and loss is not None:
            with torch.no_grad():
                measured, _ = _record_users(session, "metrics=", objective.metrics, output, fake_batch)
            if twice := sorted(metrics.keys() & measured.keys()):
                raise LoweringError(f"loss= and metrics= both return {twice[0]!r}. Rename one.")
            metrics |= measured
    _refuse_stale_output(scribe.script)
    if with_loss and loss is not None:
        metrics = objective.conventions.metrics_in(output) | metrics
    _refuse_changed_batch(fake_batch, layout)
    tensors, result_layout = flatten((returned, measured) if with_loss else (output,))
    scribe.line("torch", RESULT, RESULT, RESULT, result_layout, tensors).modes = None
    nodes = (None if loss is None else trace.node_for(loss), tuple(map(trace.node_for, results)))
    reported = {name: trace.node_for(value) for name, value in metrics.items()}
    top = trace.frame
    if top.opaque:
        raise LoweringError(f"The loss cannot be recorded: {top.opaque}. Return what it needs from forward.")
    set_info(top.graph.output(nodes), NodeInfo(top.origin, context=top.context))
    confirmed = {path for node in top.graph.nodes if (call := info(node).call) for path in call.experts}
    skeleton, kinds = session.setting.skeleton, session.modules.expert_kinds
    experts = tuple(
        layer
        for caller, layers in skeleton.expert_candidates.items()
        for layer in layers
        if layer.path in confirmed and layer.kind == kinds.get(skeleton.entries[caller].kind)
    )
    no_loss = (no_loss or why_no_loss(output)) if loss is None else None
    guards = tuple(trace.guards)
    return Lowered(
        top.graph, output_layout, top.context, guards, experts, no_loss, targets, scribe.script, reported
    )


def _refuse_stale_output(script: Script) -> None:
    """The Python values in the output of a model that is one leaf would stay those of this run."""
    model, lessons = script.calls()[0], script.lessons
    if not (model.call.opaque and script.reads_output and returns_values(model, model.result)):
        return
    # The compilation answers by opening what it has kept whole for its state alone.
    if model.call.guesses or (lessons.closed_state and not lessons.opens_state):
        raise LoweringError(
            f"The model returns Python values that tensors may decide ({model.call.source}), and a pipeline "
            "hands on only tensors. Return those instead: `value.detach()` for `value.item()`."
        )


def _first_mean(seen: list[Targets]) -> Targets | None:
    return next((each for each in seen if each.is_mean), None)


def _record_users(
    session: Session, option: str, function: Callable[[Any, Any], Any], output: Any, microbatch: Any
) -> tuple[Any, Targets | None]:
    """The user's loss or metrics. It runs as itself at run time, unless it reads the model's weights."""
    trace, is_loss = session.trace, option == LOSS
    with trace.paused():
        arguments = (output, microbatch)
        finish = session.calls.begin_function(function, arguments, {}, trace.whole.get(LOSS), cue=LOSS)
        frame, guards, in_model = trace.frame, len(trace.guards), len(trace.targets)
        line = trace.scribe.current
        trace.scribe.journal.watch(function)
    if isinstance(function, nn.Module) and any(each.requires_grad for each in function.parameters()):
        raise LoweringError(
            f"{option} has trainable parameters. Make it a submodule of the model and return its result."
        )
    try:
        result = function(output, microbatch)
    except Exception as error:
        if isinstance(error, Unsupported):
            raise
        if not (frame.guesses and is_loss):
            raise LoweringError(
                f"{option} failed on the model's output: {type(error).__name__}: {error}"
            ) from error
        with trace.paused():
            trace.frame, trace.scribe.current = frame, line
            result = trace.fresh(torch.empty(()), frame.context.grad)
    with trace.paused():
        (loss_and_metrics if is_loss else checked_metrics)(result)
        finish(result)
        if frame.opaque:
            session.modules.opaque[LOSS] = frame.opaque
        if isinstance(result, torch.Tensor):
            call = info(trace.node_for(result)).call
        else:
            nodes = trace.frame.graph.find_nodes(op="call_function", target=function)
            call = info(nodes[-1]).call if nodes else None
        targets = _first_mean(trace.targets[in_model:])
        if call and not call.as_graph:
            # Only the count of targets needs guards: those on its way, or a branch that may have led past it.
            branches = [each for each in trace.guards[guards:] if isinstance(each.expected, bool)]
            trace.guards[guards:] = trace.guards[guards : targets.guards] if targets else branches
            for each in trace.scribe.script.lines[line.index :] if line and not frame.opaque else ():
                # A rehearsal may go on from an answer that is sure.
                each.guessed &= not any(guard in trace.guards for guard in each.guards)
        inputs = frame.graph.find_nodes(op="placeholder")
        uses_own_loss = any(node.users and specs(node)[0].shape == () for node in inputs)
    return result, targets or (_first_mean(trace.targets[:in_model]) if uses_own_loss else None)


def _prepare_retry(session: Session, error: Exception) -> None:
    """Notes that the module that raised needs real tensors, or raises if that cannot help."""
    failure, setting = session.modules.failure, session.setting
    if failure is None or failure[0] is not error:
        session.trace.scribe.output.release()
        raise error
    if isinstance(error, KeyError) and (
        name := session.fake_model.names.get(id(next(iter(error.args), None)))
    ):
        raise Unsupported(
            f"The model looks {name} up in a dict that has tensors for keys, and lowering runs on other "
            "tensors. Use names for keys, as `named_parameters()` gives them."
        ) from error
    # A call may fail only because its caller went on with a made-up value.
    blamed = next((frame for frame in _outward(failure[1]) if frame.guesses), failure[1])
    origin = blamed.origin
    cause = f"{type(error).__name__}: {str(error).strip()}"
    size = setting.skeleton.size_of(setting.skeleton.parameters_under(origin.path))
    real = [
        each
        for each in _outward(failure[1])
        if setting.skeleton.entries[each.origin.path].kind in setting.real
    ]
    tried = bool(real)
    if real and real[-1].made_up_indices and real[-1].origin.path:
        # Lengths and indices must fit each other, and only the code that makes them knows how.
        blamed = real[-1].parent
        origin, tried = blamed.origin, False
        size = setting.skeleton.size_of(setting.skeleton.parameters_under(origin.path))
    if tried or size > _MAX_REAL_RUN_PARAMETERS or (isinstance(error, StagecutError) and not origin.path):
        setting.real.clear()
        session.trace.scribe.output.release()
        advice = "Check that the model itself runs on the same inputs: their names, shapes and dtypes."
        if not tried and size > _MAX_REAL_RUN_PARAMETERS:
            advice = (
                "It ran on tensors without values, and is too large to try on real ones. If the model itself "
                "runs on these inputs, move the failing lines into a small module of their own."
            )
        kernels = {
            inspect.unwrap(each).__code__ for each in setting.objective.conventions.attention_kernels()
        }
        in_kernel = any(place.f_code in kernels for place, _ in traceback.walk_tb(error.__traceback__))
        if in_kernel and not session.fake_model.in_bf16:
            advice += ' Flash attention takes no fp32 values: compile with Target(precision="bf16").'
        if setting.priced_for.device != setting.device.type:
            advice += " This host has no GPU, so it ran on the CPU: if it needs a GPU, compile where one is."
        raise LoweringError(
            f"{origin.path or 'The model'} ({origin.module_class.__name__}) fails on this microbatch: "
            f"{cause}\n{advice}"
        ) from error
    reason = (
        str(error) if isinstance(error, LoweringError) else f"it needs real tensors: {cause.splitlines()[0]}"
    )
    for place, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if setting.skeleton.authors.is_own(place.f_globals.get("__name__")):
            reason += f" ({place.f_code.co_filename}:{number})"
            break
    # A module's class may change while it runs, as a parametrization makes it do.
    setting.real[setting.skeleton.entries[origin.path].kind] = blamed.opaque or reason


def _outward(frame: Any) -> Iterator[Any]:
    while frame.parent:
        yield frame
        frame = frame.parent


def _input_names(microbatch: Any) -> list[str]:
    items = microbatch.items() if isinstance(microbatch, dict) else enumerate(microbatch)
    return [
        key if isinstance(key, str) else f"input_{key}" for key, value in items for _ in tensors_in(value)
    ]


def _live_tensor(attributes: dict[str, Any], name: str) -> torch.Tensor:
    return attributes[name] if name in attributes else attributes[BUFFERS][name]  # type: ignore[no-any-return]


def _host_value(attributes: dict[str, Any], name: str) -> torch.Tensor:
    return _live_tensor(attributes, name).detach().cpu()


def _refuse_changed_batch(batch: Any, layout: Any) -> None:
    """A step computes on copies of the batch's objects, so nothing could be written back to them."""
    now = flatten(batch)[1]
    for key, old, new in zip(layout.keys or range(len(layout.items)), layout.items, now.items, strict=False):
        is_object = not (isinstance(old, Branch) and old.is_builtin)
        if (
            is_object
            and len(tensors_in(batch[key]))
            and (layout_key(renumbered(old, [])) != layout_key(renumbered(new, [])))
        ):
            raise LoweringError(
                f"The model stores tensors in batch[{key!r}], a {type(batch[key]).__name__}, and a pipeline "
                "cannot hand them back. Leave it out of the batch."
            )


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Which tensors outlive a call must not depend on when Python happens to collect garbage."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """What the model gives to `torch.compile` is recorded as plain Python, and compiled when it runs."""
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        yield


@contextlib.contextmanager
def _kernel_failures_unlogged() -> Iterator[None]:
    """torch logs a traceback for each kernel that fake tensors cannot run, though lowering goes on."""
    logger, thread = logging.getLogger(FAKE_TENSOR_LOGGER), threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(from_elsewhere)
