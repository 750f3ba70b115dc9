"""Turn a TensorFlow model into a TensorRT engine, and check its answers at every stage."""

from trtprep.errors import ConversionError, InputError, TrtprepError
from trtprep.pipeline import Conversion, convert
from trtprep.report.model import Report
from trtprep.version import __version__

__all__ = ["Conversion", "ConversionError", "InputError", "Report", "TrtprepError", "__version__", "convert"]
