"""The example move of the documentation, which is executed from the page itself."""

import re
from pathlib import Path

import torchswarm as ts

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
SOURCE = re.search(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.S | re.M)[1]
_namespace = {"__name__": "example"}
exec(SOURCE, _namespace)
Gaussian = _namespace["Gaussian"]


class StaggeredChooser(ts.Chooser):
    """Cycles through the actions, starting at another action in each run."""

    def choose(self, state, settings, decision):
        return (state.run_number.long() + decision) % len(self.actions)


def compute_mixed_move_positions(backend, device, runs=3, iterations=7, **options):
    """Returns the next positions of runs that switch moves and restart, each at different iterations."""
    restarting_move = Gaussian(smallest=9.0)
    actions = [ts.Action(move=Gaussian()), ts.Action("local"), ts.Action(move=restarting_move)]
    controller = StaggeredChooser(actions, every=2)
    with ts.use_backend(backend):
        swarm = ts.Swarm([(-3, 4)] * 3, particles=9, runs=runs, topology=controller, device=device, **options)
        swarm.run(ts.functions.rosenbrock, iterations)
        return swarm.ask()
