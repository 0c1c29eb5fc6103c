"""Whether Flower simulates the nodes, or they are real."""

from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.superlink.grid import InMemoryGrid

from strategies.flower.guarded_grid import unguarded


def is_simulation(grid: Grid) -> bool:
    """By what Flower gave the server, in which no node has a say. In doubt, the nodes are real.

    Only Flower's simulation makes an `InMemoryGrid`. A grid that wraps one is known by its run's
    type, which the SuperLink sets.
    """
    if isinstance(unguarded(grid), InMemoryGrid):
        return True
    return hasattr(grid, "run") and grid.run.primary_task_type == TaskType.SIMULATION
