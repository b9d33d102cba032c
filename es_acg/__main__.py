import sys

from es_acg.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
