import sys

from samestep._cli import main

sys.exit(main())
