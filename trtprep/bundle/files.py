"""The names of the files in a bundle."""

MANIFEST = "manifest.json"

GRAPH = "model.pb"
SAVED_MODEL = "saved_model.pb"
ONNX = "model.onnx"
ONNX_DATA = "model.onnx.data"  # the weights, if they are too large for the ONNX file
ENGINE = "model.engine"

CONSTANTS = "constants.npz"  # inputs that the bundle feeds by itself
GOLDEN = "golden.npz"  # sample inputs, and the source's outputs for them

SCRIPT = "build.sh"
INPUTS = "inputs.bin"  # the golden inputs as raw bytes, for build.sh
GOLDEN_TEXT = "golden.txt"  # the golden outputs and their tolerances as text, for build.sh
CHECKER = "check.awk"  # with which build.sh compares the engine's outputs with those
OUTPUTS = "outputs.json"  # written by build.sh: the engine's outputs for those
BUILT = "built.sha256"  # written by build.sh: the hashes of what it made

RUNNER = "run.py"  # runs the engine where trtprep is not installed
TOLERANCES = "tolerances.npz"  # the error that each golden value may have, for run.py
DEEPSTREAM = "nvinfer.txt"  # the config of DeepStream's nvinfer, written on request

REPORT = "report.json"
PAGE = "report.html"
# A run that fails beside an earlier bundle reports under these names.
FAILED_REPORT = "report.failed.json"
FAILED_PAGE = "report.failed.html"

# Files move in in this order and out in the reverse. So even if the process is killed half way,
# the manifest covers every file that is there, and an engine only ever lies beside its own model.
ALL = (
    MANIFEST,
    GRAPH,
    SAVED_MODEL,
    ONNX_DATA,
    ONNX,
    CONSTANTS,
    GOLDEN,
    INPUTS,
    GOLDEN_TEXT,
    CHECKER,
    SCRIPT,
    TOLERANCES,
    RUNNER,
    DEEPSTREAM,
    REPORT,
    PAGE,
    FAILED_REPORT,
    FAILED_PAGE,
    BUILT,
    OUTPUTS,
    ENGINE,
)
# What `trtprep build` may replace, in the same order.
OF_A_BUILD = (MANIFEST, REPORT, PAGE, FAILED_REPORT, FAILED_PAGE, BUILT, OUTPUTS, ENGINE)
# Files that users adapt, and that no build reads. So `trtprep build` does not hold them to their hashes.
EDITABLE = (SCRIPT, RUNNER, DEEPSTREAM)
