"""What Lightning has to know of tierflow's strategy."""

from typing import Any


def is_distributed(stock: Any, connector: Any) -> bool:
    """Lightning goes by the strategy's base class, and would refuse to tune the batch size."""
    strategy = connector.strategy
    is_ours = getattr(strategy, "strategy_name", None) == "tierflow"
    return not (is_ours and strategy.world_size == 1) and bool(stock(connector))
