"""The first stage: from what the user gave to one checked graph."""

from __future__ import annotations

from collections.abc import Collection

from trtprep.commands.steps.interface import give_interface
from trtprep.commands.steps.results import CheckedGraph
from trtprep.commands.steps.run import Run
from trtprep.errors import InputError, OpError
from trtprep.export.scan import other_blockers
from trtprep.freeze.batch_range import settle_profile
from trtprep.freeze.edges import edges_of
from trtprep.freeze.frozen import Frozen
from trtprep.freeze.host_ops import refuse_host_ops
from trtprep.freeze.image_inputs import find_image_inputs
from trtprep.freeze.input_shapes import require_sizes
from trtprep.freeze.outline import Outline
from trtprep.freeze.selection import Selection, select
from trtprep.freeze.to_model import to_model
from trtprep.graph.model import Model
from trtprep.graph.revision import Revision
from trtprep.options.shapes import format_shape
from trtprep.passes.decoders.max_steps import limit_steps
from trtprep.passes.manager import check_skips
from trtprep.passes.refusals import Refusals
from trtprep.passes.rewrites.bound_inputs import bind_scalars
from trtprep.passes.tied_sizes.settle import describe_ties, settle_sizes
from trtprep.precision.exclusions import check_excluded_layers
from trtprep.precision.metric import try_metric
from trtprep.precision.rows import require_rows
from trtprep.report.model import Stage
from trtprep.sources.load import load_source
from trtprep.sources.locate import Location
from trtprep.sources.source import Source
from trtprep.tfbridge.shapes import ShapeError
from trtprep.validate.data import read_given
from trtprep.validate.memory import require_room
from trtprep.validate.validator import Validator


def read_source(given: object, run: Run) -> Source:
    """Open a `Location`, a Keras model or a function."""
    check_skips(run.options)
    lacks_data = run.options.precision == "int8" and not run.options.data
    if lacks_data and not (isinstance(given, Location) and given.kind == "tflite"):
        raise _nothing_to_calibrate_on()
    run.progress("reading the model")
    source = load_source(given, run.options)
    if lacks_data and not source.is_full_integer:
        raise _nothing_to_calibrate_on()
    return source


def _nothing_to_calibrate_on() -> InputError:
    return InputError(
        "--precision int8 needs real inputs to calibrate on.",
        "Give a few hundred typical ones with --data FILE.npz, or use --precision fp16.",
    )


def freeze(source: Source, run: Run) -> Frozen:
    """Take the next three steps. A caller that needs the model even if it is then refused takes them singly."""
    frozen = import_graph(source, choose_tensors(source, run), run)
    fit_for_engine(frozen, run)
    return frozen


def choose_tensors(source: Source, run: Run, optional_inputs: Collection[str] = ()) -> Selection:
    stage = run.report.stage("freeze")
    run.report.source_format = source.format
    stage.notices += source.notices
    return select(source, run.options, stage, optional_inputs)


def import_graph(source: Source, selection: Selection, run: Run) -> Frozen:
    stage, outline = run.report.stage("freeze"), Outline(source, selection)
    run.report.graph = outline.picture(None)
    run.progress("freezing")
    try:
        model = to_model(source, selection, run.options, stage)
        bind_scalars(model, selection, run.options, stage)
    except OpError as error:
        raise _with_other_blockers(error, selection, run) from None
    except ShapeError as error:
        typed = [f"{name}={format_shape(shape)}" for name, shape in selection.typed_shapes.items() if shape]
        if len(typed) > 1:  # fixed sizes that break a tie show this early
            error.cause = f"at {', '.join(typed)}, {error.cause}"
        raise
    return Frozen(source, selection, model, outline)


def fit_for_engine(frozen: Frozen, run: Run) -> None:
    """Refuse early what the last stage could not take, settle the profile, and apply --rename, --nchw and the like."""
    model, options, stage = frozen.model, run.options, run.report.stage("freeze")
    try:
        refuse_host_ops(model, for_engine=options.reaches("export"))
    except OpError as error:
        raise _with_other_blockers(error, frozen.selection, run) from None
    images = find_image_inputs(model, options, stage)
    doubt = settle_sizes(model, frozen.selection, options, stage)
    if options.reaches("export"):
        require_sizes(model)
    check_excluded_layers(model, options)  # refuses an unknown name now, and not after the export
    settle_profile(model, stage, is_for_dla=options.dla is not None, likely_cause=doubt)
    give_interface(frozen, images, options, stage)
    if options.max_steps:
        limit_steps(model, options, stage)
        frozen.selection.has_step_bound = True
    describe_ties(model, stage)
    describe(model, stage, run)
    stage.summary = f"{frozen.source.format}, {stage.nodes} nodes"


def run_source(frozen: Frozen, run: Run) -> Validator | None:
    """Get the source's answers, which every stage is compared with."""
    if not run.options.validate:
        return None
    require_room(frozen.model)
    options = run.options
    if options.data or options.eval_data:
        run.progress("reading the data")
    given = read_given(frozen, options, run.folder)
    if options.precision == "int8":
        require_rows(given)
    run.progress("running the source model")
    validator = Validator(frozen.source, frozen.selection, frozen.model, options, given)
    if options.metric:
        try_metric(validator)
    for flag, path in (("--data", options.data), ("--eval-data", options.eval_data)):
        if path and path.is_dir():
            from trtprep.validate.images import picture_notices  # most runs need no Pillow

            for notice in picture_notices(flag, path):
                run.report.stage("freeze").notice(notice)
    return validator


def check_frozen(frozen: Frozen, validator: Validator | None, run: Run) -> CheckedGraph:
    model = frozen.model
    if validator:
        run.progress("checking the frozen graph")
        validator.check_frozen(model, run.report.stage("freeze"))
    return CheckedGraph(frozen, validator, Refusals(), "freeze", Revision.of(model), model.is_half())


def describe(model: Model, stage: Stage, run: Run) -> None:
    """Put the model's size, inputs and outputs into the report."""
    stage.nodes = model.count_nodes()
    run.report.inputs, run.report.outputs = edges_of(model)


def _with_other_blockers(error: OpError, selection: Selection, run: Run) -> OpError:
    """This error keeps the export from running, so add the ops that the export would refuse."""
    others = other_blockers(selection, run.options.target, error.cause) if run.options.reaches("export") else []
    if not others:
        return error
    also = "\n  ".join(["These block it too:", *others])
    error.cause = f"{error.cause}\n{also}"
    return error
