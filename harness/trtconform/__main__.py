import sys

from trtconform.cli.main import main

sys.exit(main())
