"""How many blocks decode keeps on the GPU, when the cache is offloaded."""

from nosa_tune.engine.engine import Engine
from nosa_tune.engine.memory import free_bytes
from nosa_tune.kernel_templates.cache.view import blocks_for
from nosa_tune.kv_cache.storage import Storage

# A trained model keeps coming back to blocks that it picked a few steps before. A pool that holds
# only the budget has dropped those, and fetches them again.
BUDGETS_IN_A_ROOMY_POOL = 2
MOST_OF_THE_FREE_MEMORY = 0.25  # that a roomy pool may take


def default_pool_blocks(engine: Engine, storage: Storage, blocks: int) -> int:
    """Chooses a roomy pool if the device can spare the memory, and else the smallest."""
    roomy = BUDGETS_IN_A_ROOMY_POOL * engine.budget.total
    roomy_bytes = pool_bytes(engine, storage, blocks, roomy)
    if not roomy_bytes:  # this model has no pool, so the device need not be asked
        return roomy
    spare_bytes = MOST_OF_THE_FREE_MEMORY * free_bytes(engine.device)
    return roomy if roomy_bytes <= spare_bytes else engine.budget.total


def pool_slots(engine: Engine, blocks: int, pool_blocks: int | None) -> int:
    """The slots for each layer, sequence and KV head, if sequences have at most `blocks`.

    Without `pool_blocks`, they are as few as a step needs.
    """
    if not (engine.offload and engine.method.selects):
        return 0
    wanted = max(pool_blocks or engine.budget.total, blocks_for(engine.shape.dense_len))
    return min(wanted, blocks)


def pool_bytes(engine: Engine, storage: Storage, blocks: int, pool_blocks: int) -> int:
    slots = pool_slots(engine, blocks, pool_blocks)
    sequences = len(storage.lengths)
    return engine.shape.layers * sequences * slots * storage.layout.block_bytes
