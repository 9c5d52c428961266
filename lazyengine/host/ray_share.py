"""The share of a GPU that Ray has given this process. Ray counts such shares, and enforces none."""

import sys

from lazyengine.internals.ray import is_ray_worker


def ray_gpu_share() -> float | None:
    """The fraction of a GPU that this Ray actor or task holds. None outside one, and for whole GPUs."""
    ray = sys.modules.get("ray")  # a worker of Ray's has imported it
    if ray is None or not ray.is_initialized() or not is_ray_worker(ray):
        return None
    share = ray.get_runtime_context().get_assigned_resources().get("GPU", 0)
    return float(share) if 0 < share < 1 else None
