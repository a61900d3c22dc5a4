"""The MuJoCo sensors behind the terms that `qpos` and `qvel` do not determine.

Every engine evaluates them in its last physics step, as `mj_step` does in a user's loop.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjtObj, mjtSensor

from recaudit.arrays import Array
from recaudit.engines.base import NET_FORCE_REDUCTION
from recaudit.errors import RecauditError, check_choice
from recaudit.policy.description import Description
from recaudit.policy.term_config import AccelerometerTerm, ContactTerm, SensorTerm
from recaudit.robot.joints import find_element
from recaudit.robot.kinematics import rotate_vector
from recaudit.robot.robot import Robot
from recaudit.robot.scene import Scene
from recaudit.robot.terrain import find_colliding_geoms

_FOUND, _NET_FORCE = (1, 0, 1), (2, NET_FORCE_REDUCTION, 1)
"""The `intprm` of a contact sensor: its data fields as bits, its reduction and its slot count."""
_MAX_GROUND_GEOMS = 16
"""Above this count, contacts are matched by body, which needs fewer sensors but excludes MJX."""


class _Sensor(NamedTuple):
    type: mjtSensor
    objtype: mjtObj
    objid: int
    reftype: mjtObj = mjtObj.mjOBJ_UNKNOWN
    refid: int = -1
    intprm: tuple[int, int, int] = (0, 0, 0)

    @property
    def name(self) -> str:
        return "/".join(str(int(part)) for part in (*self[:-1], *self.intprm))


def make_robot(description: Description, scene: Scene) -> Robot:
    """Return the robot, with the sensors of the observation terms in its model."""
    robot = Robot(description, scene)
    terms = [term for term in description.observation.terms if isinstance(term, SensorTerm)]
    sensors = [each for term in terms for group in _list_sensors(term, robot) for each in group]
    if not sensors:
        return robot
    return Robot(description, scene, lambda spec: _add_sensors(spec, scene, sensors))


def build_sensor_term(term: SensorTerm, robot: Robot) -> tuple[int, Callable[[Array], Array]]:
    """Return the width of `term`, and the function that computes it from `sensordata`."""
    groups = [
        np.concatenate([_get_indices(robot.model, sensor) for sensor in group])
        for group in _list_sensors(term, robot)
    ]
    if isinstance(term, AccelerometerTerm):
        if term.site is not None:
            return 3, lambda data: data[groups[0]]
        acceleration_w, quat = groups
        conjugate = np.array([1, -1, -1, -1], np.float32)
        return 3, lambda data: rotate_vector(data[quat] * conjugate, data[acceleration_w])

    def detect_contact(values: Array) -> Array:
        if term.threshold_n is None:
            return values.sum() > 0
        return jnp.linalg.norm(values.reshape(-1, 3).sum(axis=0)) > term.threshold_n

    return len(groups), lambda data: jnp.float32([detect_contact(data[g]) for g in groups])


def get_contact_names(term: ContactTerm, robot: Robot) -> list[str]:
    """Return the name of the geom or body behind each value of `term`."""
    feet = (robot.model.body(foot).name or f"body {foot}" for foot in robot.feet)
    return term.geoms or term.bodies or list(feet)


def find_robot_site(robot: Robot, name: str) -> int:
    """Return the id of the site `name`, which must be on the robot."""
    site = find_element(robot.model, "site", name)
    if robot.model.site_bodyid[site] not in robot.bodies:
        raise RecauditError(f"The site '{name}' is not on the robot. Name another.")
    return site


def _list_sensors(term: SensorTerm, robot: Robot) -> list[list[_Sensor]]:
    """Return the sensors of `term`, in one group per foot or per vector."""
    if isinstance(term, ContactTerm):
        return _list_contact_sensors(term, robot)
    if term.site is not None:
        site = find_robot_site(robot, term.site)
        return [[_Sensor(mjtSensor.mjSENS_ACCELEROMETER, mjtObj.mjOBJ_SITE, site)]]
    point = mjtObj.mjOBJ_BODY if term.point == "com" else mjtObj.mjOBJ_XBODY
    return [
        [_Sensor(mjtSensor.mjSENS_FRAMELINACC, point, robot.base)],
        [_Sensor(mjtSensor.mjSENS_FRAMEQUAT, mjtObj.mjOBJ_XBODY, robot.base)],
    ]


def _list_contact_sensors(term: ContactTerm, robot: Robot) -> list[list[_Sensor]]:
    model, solid = robot.model, robot.terrain.solid
    geom_names = np.array([model.geom(geom).name for geom in range(model.ngeom)])
    can_touch = find_colliding_geoms(model, solid) & np.isin(model.geom_bodyid, robot.bodies)
    for name in term.geoms or ():
        check_choice(
            "colliding robot geom", name, list(filter(None, geom_names[can_touch].tolist()))
        )
    bodies = [find_element(model, "body", name) for name in term.bodies or ()] or robot.feet
    masks = [geom_names == name for name in term.geoms or ()]
    masks = masks or [model.geom_bodyid == body for body in bodies]

    reftype, refids = mjtObj.mjOBJ_GEOM, np.flatnonzero(solid)
    if len(refids) > _MAX_GROUND_GEOMS:
        reftype, refids = mjtObj.mjOBJ_BODY, np.unique(model.geom_bodyid[solid])
    intprm, groups = _FOUND if term.threshold_n is None else _NET_FORCE, []
    for name, mask in zip(get_contact_names(term, robot), masks, strict=True):
        if not (geoms := np.flatnonzero(mask & can_touch).tolist()):
            raise RecauditError(
                f"The body '{name}' of the foot_contact term has no robot geom that collides with "
                "the ground. Set the term's bodies or geoms to those of the feet."
            )
        groups.append(
            [
                _Sensor(mjtSensor.mjSENS_CONTACT, mjtObj.mjOBJ_GEOM, geom, reftype, refid, intprm)
                for geom in geoms
                for refid in refids.tolist()
            ]
        )
    return groups


def _add_sensors(spec: mujoco.MjSpec, scene: Scene, sensors: list[_Sensor]) -> None:
    """Add `sensors` to a compiled `spec`, whose elements are in the order of their ids."""
    elements = {mjtObj.mjOBJ_GEOM: spec.geoms, mjtObj.mjOBJ_SITE: spec.sites}

    def ensure_name(objtype: mjtObj, index: int) -> str:
        element = elements.get(objtype, spec.bodies)[index]
        element.name = element.name or f"#{index}"
        return element.name

    spec.option.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
    scene_spec = scene.make_spec()
    for sensor in dict.fromkeys(sensors):
        added = spec.add_sensor(name=sensor.name, type=sensor.type, intprm=sensor.intprm)
        added.objtype, added.objname = sensor.objtype, ensure_name(sensor.objtype, sensor.objid)
        if sensor.refid >= 0:
            added.reftype, added.refname = sensor.reftype, ensure_name(sensor.reftype, sensor.refid)
        if sensor.type == mjtSensor.mjSENS_ACCELEROMETER:
            added.cutoff = _read_cutoff(scene_spec, added.objname)


def _read_cutoff(scene_spec: mujoco.MjSpec, site: str) -> float:
    """Return the cutoff of the scene's first accelerometer at `site`, or 0 for no cutoff."""
    for sensor in scene_spec.sensors:
        if sensor.type == mjtSensor.mjSENS_ACCELEROMETER and sensor.objname == site:
            if sensor.delay or np.any(sensor.interval):
                raise RecauditError(
                    f"The accelerometer at site '{site}' has a delay or interval, whose buffer a "
                    "snapshot does not hold. Remove these attributes from the scene."
                )
            return sensor.cutoff
    return 0.0


def _get_indices(model: mujoco.MjModel, sensor: _Sensor) -> np.ndarray:
    """Return the indices of `sensor` in `sensordata`."""
    index = mujoco.mj_name2id(model, mjtObj.mjOBJ_SENSOR, sensor.name)
    if index < 0:
        raise RecauditError(
            "The robot's model has no sensors for the accelerometer or foot_contact term. Build "
            "the robot with recaudit.policy.sensors.make_robot."
        )
    return model.sensor_adr[index] + np.arange(model.sensor_dim[index])
