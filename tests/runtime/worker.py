"""The command, with TensorFlow unimportable, a short heartbeat timeout and a check on tables.

With MAX_TABLE_ROWS in the environment, it fails if the host or a device holds more of a table.
"""

import os
import sys

sys.modules["tensorflow"] = sys.modules["mesh_tensorflow"] = None

from mtf_embed.cli.main import main
from mtf_embed.runtime import distributed, xla
from mtf_embed.storage import checkpoints

MAX_TABLE_ROWS = int(os.environ.get("MAX_TABLE_ROWS", sys.maxsize))
set_variables, write_shards = xla.XlaEngine.set_variables, checkpoints.write_shards


def check_rows(shards):
    for name in shards.keys() & {"embedding_0", "embedding_0_slot_r"}:
        assert sum(map(len, shards[name].values())) <= MAX_TABLE_ROWS


def set_checked_variables(engine, shards):
    check_rows(shards)
    set_variables(engine, shards)
    on_devices = {
        x.index[0].start: x.data for x in engine._arrays["embedding_0"].addressable_shards
    }
    check_rows({"embedding_0": on_devices})


def write_checked_shards(path, specs, shards):
    check_rows(shards)
    write_shards(path, specs, shards)


if __name__ == "__main__":
    distributed.HEARTBEAT_TIMEOUT_SECONDS = 10
    xla.XlaEngine.set_variables, checkpoints.write_shards = (
        set_checked_variables,
        write_checked_shards,
    )
    main()
