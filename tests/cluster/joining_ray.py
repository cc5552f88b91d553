"""Ray's command, for a second node on loopback.

The switch that keeps Ray on 127.0.0.1 also makes `ray start --address` refuse. It stays as it is
for all but that one check.
"""

from types import SimpleNamespace

from ray.scripts import scripts

scripts.ray_constants = SimpleNamespace(
    **vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
)
scripts.main()
