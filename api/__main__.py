import sys

from tvmcast._cli import main

sys.exit(main())
