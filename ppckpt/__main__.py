import sys

from ppckpt.cli import main

sys.exit(main())
