"""``python -m torchswarm.train [+experiment=NAME] [KEY=VALUE ...]``: run an experiment, or a sweep."""

import sys

from torchswarm.studies.launch import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
