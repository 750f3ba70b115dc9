import sys

from trtprep.cli.main import command

sys.exit(command())
