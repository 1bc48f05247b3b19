"""The table of each method's description and settings."""

from torchswarm.studies.records import Results
from torchswarm.studies.report.content import ReportTable, build_frame

_DESCRIPTIONS = {
    "global": "PSO in which every particle follows the best of the swarm",
    "local": "PSO on a ring, in which a particle follows the best of its two neighbors and itself",
    "von_neumann": "PSO on a torus, in which a particle has four neighbors",
    "dynamic": "PSO on a graph that stagnant particles rewire",
    "random": "PSO that switches at random among the agent's actions",
    "ppo": "PSO whose topology is picked by a PPO agent that this run trained",
    "learned": "A swarm whose moves are picked by the shipped controller",
    "gradient": "Steps along a slope that mirrored pairs of policies estimate",
    "constant": "The shipped controller's best single action",
    "timetable": "Four of the shipped controller's actions, in a fixed order",
    "cmaes": "EvoTorch's CMA-ES, with restarts",
    "snes": "EvoTorch's separable natural evolution strategy",
    "pgpe": "EvoTorch's PGPE",
    "scipy_de": "SciPy's differential evolution",
    "dual_annealing": "SciPy's dual annealing",
    **dict.fromkeys(("arrde", "lsrtde", "jso"), "An adaptive differential evolution, from minionpy"),
    **dict.fromkeys(("bipop", "rcmaes"), "A CMA-ES with restarts, from minionpy"),
    "biteopt": "BiteOpt, from fcmaes",
}


def build_methods_table(results: Results) -> ReportTable:
    """`results.info["methods"]` has each method's kind and settings. By default, the kind is the name."""
    method_info = results.info.get("methods", {})
    rows = []
    for name in dict.fromkeys(trials.method for trials in results.trials):
        info = method_info.get(name, {"kind": name, "settings": {}})
        settings = ", ".join(f"{key} {value}" for key, value in info["settings"].items())
        if info["kind"] in _DESCRIPTIONS or settings:
            description = _DESCRIPTIONS.get(info["kind"], "A swarm with a controller or a move of its own")
            rows.append({"method": name, "is": description, "settings": settings})
    caption = "Settings that are not listed have their defaults."
    return ReportTable("methods", "Methods and settings", build_frame(rows), caption, show_in_console=False)
