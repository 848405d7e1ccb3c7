import sys

from samestep._commands.main import main

sys.exit(main())
