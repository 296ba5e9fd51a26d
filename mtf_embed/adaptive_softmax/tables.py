"""The weights of each cluster, under upstream's names and shapes."""

import dataclasses
from collections.abc import Sequence

from mtf_embed.compat import UnevenDimension, mtf, tf
from mtf_embed.config.clusters import Cluster, list_table_names
from mtf_embed.ops.einsum import einsum
from mtf_embed.ops.slicewise import map_elementwise
from mtf_embed.ops.variables import create_normal_weight


@dataclasses.dataclass(frozen=True)
class Table:
    """A cluster's vectors and, if they are not as wide as the model, their projection."""

    cluster: Cluster
    rows: mtf.Tensor
    projection: mtf.Tensor | None

    def project_up(self, x: mtf.Tensor) -> mtf.Tensor:
        if self.projection is None:
            return x
        return einsum(x, self.projection, [*x.shape[:-1], self.projection.shape[1]])

    def project_down(self, x: mtf.Tensor) -> mtf.Tensor:
        if self.projection is None:
            return x
        return einsum(x, self.projection, [*x.shape[:-1], self.projection.shape[0]])

    def contains(self, ids: mtf.Tensor) -> mtf.Tensor:
        start, stop = self.cluster.start, self.cluster.stop
        return map_elementwise(lambda ids: (ids >= start) & (ids < stop), ids, dtype=tf.bool)

    def stop_gradient(self) -> "Table":
        projection = self.projection and mtf.stop_gradient(self.projection)
        return Table(self.cluster, mtf.stop_gradient(self.rows), projection)


def create_tables(
    mesh: mtf.Mesh,
    name: str,
    clusters: Sequence[Cluster],
    vocab_dim: mtf.Dimension,
    model_dim: mtf.Dimension,
    dtype: mtf.VariableDType,
) -> list[Table]:
    """The head's table ends with one row for each tail."""
    tables, names = [], list_table_names(name, [x.width for x in clusters], model_dim.size)
    for cluster, (rows_name, projection_name) in zip(clusters, names, strict=True):
        tail_rows = 0 if cluster.start else len(clusters) - 1
        row_dim = UnevenDimension(vocab_dim.name, cluster.size + tail_rows)
        if projection_name is None:
            rows = create_normal_weight(mesh, rows_name, [row_dim, model_dim], dtype, 1.0)
            projection = None
        else:
            inner, stddev = mtf.Dimension("inner_vocab", cluster.width), cluster.width**-0.25
            rows = create_normal_weight(mesh, rows_name, [row_dim, inner], dtype, stddev)
            projection = create_normal_weight(
                mesh, projection_name, [inner, model_dim], dtype, stddev
            )
        tables.append(Table(cluster, rows, projection))
    return tables
