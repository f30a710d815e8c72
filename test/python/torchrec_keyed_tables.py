"""The tables that the tests of keyed tables under TorchRec share, and how they run a job."""

import ranks
from torchrec_job import Job, Table

ROW = Table("k_row", 37, "row", features=2)
ROW_MEAN = Table("k_mean", 30, "row", pooling="MEAN", features=2)
WHOLE = Table("k_whole", 21, "last", pooling="MEAN")
PLAIN = (Table("a", 20, "row"), Table("b", 9, "row", pooling="MEAN"), Table("c", 11, "table"))
BESIDE = (ROW, PLAIN[0], ROW_MEAN, PLAIN[1], WHOLE, PLAIN[2])


def on(job, function, *arguments, **options):
    """What the first rank returns."""
    return ranks.run(len(job.sizes), function, job, *arguments, **options)[0]


def under(job, sharding):
    return job.but(tables=tuple(table._replace(sharding=sharding) for table in job.tables))


EVICTING = Job((Table("k", 200, "row"),), steps=range(12), sizes=(3, 3))
