"""The ground under the robot, and the other geoms that the robot can collide with."""

import copy
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Bool, Float

from recaudit.arrays import Array

_MIN_CELL_M = 0.02
_MAX_CELLS_PER_AXIS = 1024
_MAX_RANGE_M = 50.0
"""The height map covers at most this distance from the start position."""
_RAY_ORIGIN_HEIGHT_M = 1e5
"""`mj_multiRay` takes one origin. From this height its rays are vertical to within 0.5 mm per m."""
_MIN_FLOOR_NORMAL_Z = 0.5
"""A plane that is steeper than 60 degrees is a wall."""


class _HeightMap(NamedTuple):
    origin: Float[np.ndarray, "2"]
    cell_m: float
    heights: Float[np.ndarray, "x y"]
    """World z, or -inf where there is no geom. The outermost cells have none."""


def find_colliding_geoms(
    model: mujoco.MjModel, geoms: Bool[np.ndarray, " ngeom"]
) -> Bool[np.ndarray, " ngeom"]:
    """Return a mask of the other geoms that can collide with one of `geoms`."""
    contype, conaffinity = model.geom_contype, model.geom_conaffinity
    mask = (contype & np.bitwise_or.reduce(conaffinity[geoms])) != 0
    mask |= (conaffinity & np.bitwise_or.reduce(contype[geoms])) != 0
    mask[model.pair_geom1[geoms[model.pair_geom2]]] = True
    mask[model.pair_geom2[geoms[model.pair_geom1]]] = True
    return mask & ~geoms


def get_geom_label(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> str:
    """Return the geom's quoted name, or its type and position if it has none."""
    if name := model.geom(geom).name:
        return f"'{name}'"
    shape = mujoco.mjtGeom(model.geom_type[geom]).name.removeprefix("mjGEOM_").lower()
    return f"{shape} at ({', '.join(f'{value:.3g}' for value in data.geom_xpos[geom])})"


class Terrain:
    """The ground height from a scene's static geoms: planes exactly, the rest from a height map.

    Args:
        model: The scene.
        data: The start state, after `mj_kinematics`.
        base: The id of the robot's base body.
    """

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData, base: int) -> None:
        self._model, self._data = model, data
        self.solid = find_colliding_geoms(model, model.body_rootid[model.geom_bodyid] == base)
        """A mask of the geoms outside the robot that it can collide with."""
        static = self.solid & (model.body_dofnum[model.body_weldid[model.geom_bodyid]] == 0)
        is_plane = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value
        normals = data.geom_xmat[:, 2::3]
        self._start = start = data.xipos[base].copy()
        planes = np.flatnonzero(static & is_plane & (normals[:, 2] > _MIN_FLOOR_NORMAL_Z))
        slopes = -normals[planes, :2] / normals[planes, 2:]
        intercepts = data.geom_xpos[planes, 2] - np.sum(slopes * data.geom_xpos[planes, :2], axis=1)
        self._planes = list(zip(slopes.tolist(), intercepts.tolist(), strict=True))

        self._mapped = static & ~is_plane
        # A ceiling above the start position would hide all the ground below it.
        while (overhead := self._cast_rays(start, np.array([[0.0, 0.0, 1.0]]))[0][0]) >= 0:
            self._mapped[overhead] = False
        [below], [distance] = self._cast_rays(start, np.array([[0.0, 0.0, -1.0]]))
        heights = dict(zip(planes.tolist(), slopes @ start[:2] + intercepts, strict=True))
        heights |= {int(below): start[2] - distance} if below >= 0 else {}
        self.floor = max(heights, key=heights.__getitem__, default=None)
        """The id of the geom that the robot starts on."""
        self.start_z = float(max(heights.values(), default=0.0))
        """The world z of the ground at the start position."""
        self.obstacles = {
            geom: get_geom_label(model, data, geom)
            for geom in np.flatnonzero(self.solid).tolist()
            if geom != self.floor and geom not in planes
        }
        """The label of each solid geom but the floor, by geom id."""

    def get_height(
        self, xy: Float[Array, "*points 2"], below_z: Array = np.inf
    ) -> Float[Array, "*points"]:
        """Return the world z of the ground at `xy`. Geoms that reach above `below_z` are ignored."""
        layers = [
            intercept + xy @ np.float32(slope) if any(slope) else jnp.full(xy.shape[:-1], intercept)
            for slope, intercept in self._planes
        ]
        if self._mapped.any():
            origin, cell_m, heights = self._height_map
            cell = jnp.clip(jnp.round((xy - origin) / cell_m), 0, np.array(heights.shape) - 1)
            height = jnp.asarray(heights)[cell[..., 0].astype(int), cell[..., 1].astype(int)]
            layers.append(jnp.where(height <= below_z, height, -jnp.inf))
            if not self._planes:
                # Beyond the edge the lowest ground continues, so leaving the terrain ends in a fall.
                layers.append(jnp.full_like(height, heights[np.isfinite(heights)].min()))
        return jnp.stack(layers).max(axis=0) if layers else jnp.zeros(xy.shape[:-1])

    @cached_property
    def _height_map(self) -> _HeightMap:
        model, data, mapped = self._model, self._data, self._mapped
        rotations = data.geom_xmat[mapped].reshape(-1, 3, 3)[:, :2]
        centres = data.geom_xpos[mapped, :2] + np.matvec(rotations, model.geom_aabb[mapped, :3])
        extents = np.matvec(np.abs(rotations), model.geom_aabb[mapped, 3:])
        bounds = self._start[:2] - _MAX_RANGE_M, self._start[:2] + _MAX_RANGE_M
        low, high = np.clip([(centres - extents).min(0), (centres + extents).max(0)], *bounds)
        cell_m = max(_MIN_CELL_M, (high - low).max() / _MAX_CELLS_PER_AXIS)
        # Cell centres lie off the edges of the geoms, where a ray's hit depends on rounding.
        axes = [
            np.arange(a + cell_m / 2, b + cell_m, cell_m) for a, b in zip(low, high, strict=True)
        ]
        grid = np.stack(np.meshgrid(*axes, [0.0], indexing="ij"), axis=-1)
        origin = np.array([*(low + high) / 2, _RAY_ORIGIN_HEIGHT_M])
        directions = grid.reshape(-1, 3) - origin
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        geoms, distances = self._cast_rays(origin, directions)
        heights = np.where(geoms >= 0, origin[2] + distances * directions[:, 2], -np.inf)
        padded = np.pad(heights.reshape(grid.shape[:2]), 1, constant_values=-np.inf)
        return _HeightMap(low - cell_m / 2, cell_m, padded.astype(np.float32))

    def _cast_rays(
        self, origin: np.ndarray, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the first mapped geom on each ray, or -1, and its distance."""
        count = len(directions)
        geoms, distances = np.full(count, -1, np.int32), np.zeros(count)
        if self._mapped.any():
            model = copy.copy(self._model)
            model.geom_group[:] = ~self._mapped
            model.geom_rgba[:, 3], model.geom_matid[:] = 1, -1  # rays pass through invisible geoms
            group = np.array([1, 0, 0, 0, 0, 0], np.uint8)
            mujoco.mj_multiRay(
                *(model, self._data, origin, directions.ravel(), group, True, -1),
                *(geoms, distances, None, count, mujoco.mjMAXVAL),
            )
        return geoms, distances
