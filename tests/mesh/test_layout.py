import pytest

import mtf_embed
from mtf_embed import Config, UsageError
from mtf_embed.compat import mtf
from mtf_embed.mesh.layout import choose_layout


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mesh_shape": "model:4", "num_heads": 6}, "'heads' has size 6.*'model' of size 4"),
        ({"mesh_shape": "batch:3"}, "'batch' has size 16.*'batch' of size 3"),
        ({"mesh_shape": "x:2", "layout": "batch:x,vocab:x"}, "'batch'.*'vocab'.*axis 'x'"),
        ({"mesh_shape": "x:2"}, "shards nothing over mesh axis 'x'"),
        ({"mesh_shape": "x:2", "layout": "head:x"}, "Did you mean 'heads'"),
        ({"mesh_shape": "batch=2"}, "must look like"),
    ],
)
def test_invalid_layout_is_refused(values, message):
    with pytest.raises(UsageError, match=message):
        choose_layout(Config(**values), 1)


@pytest.mark.parametrize(
    ("batch", "replicas", "budget", "expected"),
    [
        (32, 1, None, 1),
        (32, 1, 400, 8),
        (32, 4, 400, 2),
        (32, 4, 10**6, 1),
        (32, 4, 1, 8),
        (12, 1, 500, 3),
        (7, 1, 600, 7),
    ],
)
def test_microbatch_count(batch, replicas, budget, expected):
    dims = mtf.Dimension("batch", batch), mtf.Dimension("length", 100)
    mesh = f"x:{replicas},model:2", "batch:x,heads:model"
    assert mtf_embed.serialize_num_microbatches(*dims, *mesh, budget) == expected


def test_default_rules_follow_the_axis_names():
    rules = choose_layout(Config(mesh_shape="data:2,model:4"), 1).rules
    assert rules == {"batch": "data"} | dict.fromkeys(
        ["vocab", "heads", "d_ff", "experts"], "model"
    )
