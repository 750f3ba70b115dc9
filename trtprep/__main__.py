import sys

from trtprep.cli.main import main

sys.exit(main())
