"""The method's episode in plain MuJoCo and ONNX Runtime, as a reference for recaudit.

It imports nothing from recaudit. It keeps the scene's physics as written, runs the PD loop in
Python before each physics step, and runs one episode at a time in each process. It is also the
inner loop of the speed baseline, so all constants are precomputed on loading.

    python benchmarks/plain_loop.py POLICY --episodes 300 --push 1 2 --probe 0.5 1 --command 0.5 0 0
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import time
import tomllib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
import onnxruntime

Sizes = tuple[float, float]
Command = tuple[float, float, float]

DELAY_STEPS = 15
HORIZON_S = 3.0
WALK_S = (2.0, 6.0)

_BASE_SITE = "plain_loop_base"
_UNBOUNDED = (-np.inf, np.inf)
_PHYSICS = mujoco.mjtState.mjSTATE_INTEGRATION
_DIVERGED = mujoco.mjtWarning.mjWARN_BADQACC.value


class Snapshot(NamedTuple):
    """The state needed to continue an episode. The loop replaces these arrays and never mutates them."""

    physics: np.ndarray
    command: np.ndarray
    steps: int
    target: np.ndarray
    actions: tuple[np.ndarray, np.ndarray]
    history: np.ndarray | None
    memory: list[np.ndarray]


def expand_per_joint(value: Any, names: list[str], fallback: Any = np.nan) -> np.ndarray:
    """Expand a per-joint setting of `policy.toml` to one number per joint."""
    values = np.full(len(names), fallback, float)
    if not isinstance(value, dict):
        return values if value is None else np.full(len(names), value, float)
    for index, name in enumerate(names):
        hits = [number for key, number in value.items() if re.fullmatch(key, name)]
        values[index] = value.get(name, hits[-1] if hits else values[index])
    return values


def build_model(directory: Path, config: dict[str, Any]) -> mujoco.MjModel:
    """Compile the scene with the settings in `config`, without elements that do not affect the dynamics."""
    spec = mujoco.MjSpec.from_file(str(directory / config.get("scene", "scene.xml")))
    joints, model = config["joints"], spec.compile()
    names, is_pd = joints["names"], joints.get("control") == "pd"
    spec.option.timestep = config["timing"].get("physics_s", spec.option.timestep)
    spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
    actuators = {actuator.target: actuator for actuator in spec.actuators}
    settings = [
        expand_per_joint(joints.get(key), names) for key in ("armature", "kp", "kd", "torque_limit")
    ]
    for name, armature, kp, kd, limit in zip(names, *settings, strict=True):
        if not np.isnan(armature):
            spec.joint(name).armature = armature
        if name not in actuators:
            actuators[name] = spec.add_actuator(target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        elif is_pd == bool(actuators[name].biasprm.any()):
            raise ValueError(f"{name}: 'pd' needs a motor, and 'position' a position actuator.")
        if is_pd:
            continue
        servo = actuators[name]
        servo.biastype = mujoco.mjtBias.mjBIAS_AFFINE
        if not np.isnan(kp):
            servo.gainprm[0], servo.biasprm[1] = kp, -kp
        if not np.isnan(kd):
            servo.biasprm[2] = -kd
        if not np.isnan(limit):
            own = servo.forcerange if servo.forcerange.any() else [-np.inf, np.inf]
            servo.forcerange, servo.forcelimited = np.clip(own, -limit, limit), True
    base = model.body_rootid[model.jnt_bodyid[model.joint(names[0]).id]]
    spec.bodies[base].add_site(name=_BASE_SITE)
    # MuJoCo would update all of these at every physics step.
    for element in (*spec.sensors, *spec.lights, *spec.cameras):
        spec.delete(element)
    spec.compiler.discardvisual = not (spec.option.density or spec.option.viscosity)
    return spec.compile()


class Observer:
    """Reads the observation terms from `data`, and lays them out with their history."""

    def __init__(self, loop: "PlainLoop") -> None:
        self._loop, self._model, self._data = loop, loop.model, loop.data
        self._quat = loop.qpos[loop.base_qpos + 3 : loop.base_qpos + 7]
        self._turn = np.zeros(9)
        self._needs_poses = self._needs_velocities = False
        layout = loop.config["observation"]
        terms = layout["terms"]
        self._readers = [self._create_reader(term) for term in terms]

        picks, start = [], 0
        for term, read in zip(terms, self._readers, strict=True):
            width = len(read())
            picks.append(start + np.arange(width)[term.get("select", slice(None))])
            start += width
        widths = [len(pick) for pick in picks]
        self._select = _as_slice(np.concatenate(picks))
        scales = [np.full(n, t.get("scale", 1.0)) for t, n in zip(terms, widths, strict=True)]
        self._scale = np.concatenate(scales)
        bounds = np.repeat([term.get("clip", _UNBOUNDED) for term in terms], widths, axis=0)
        self._clip_terms = _create_clip_function(*bounds.T)
        self._clip_frame = _create_clip_function(*layout.get("clip", _UNBOUNDED))

        pieces = [
            (index, age)
            for index, term in enumerate(terms)
            for age in range(term.get("history", layout.get("history", 1)))
        ]
        newest_first = layout.get("order") == "newest_first"
        pieces.sort(key=lambda piece: piece[1] if newest_first else -piece[1])
        if layout.get("stacking") != "frame":
            pieces.sort(key=lambda piece: piece[0])
        edges = np.cumsum([0, *widths])
        places = [age * edges[-1] + np.arange(*edges[index : index + 2]) for index, age in pieces]
        self.order = _as_slice(np.concatenate(places))
        """Return the history index of each observation value."""
        self._depth = 1 + max(age for _, age in pieces)
        self._fills_with_copies = layout.get("fill") != "zeros"

    def extend(self, history: np.ndarray | None) -> np.ndarray:
        """Return `history`, a concatenation of frames, with the current frame prepended."""
        if self._needs_poses:
            mujoco.mj_kinematics(self._model, self._data)
        if self._needs_velocities:
            mujoco.mj_comPos(self._model, self._data)
            mujoco.mj_comVel(self._model, self._data)
        mujoco.mju_quat2Mat(self._turn, self._quat)
        values = np.concatenate([read() for read in self._readers])[self._select]
        frame = self._clip_frame(self._clip_terms(values) * self._scale).astype(np.float32)
        if self._depth == 1:
            return frame
        if history is None:
            history = np.tile(frame * self._fills_with_copies, self._depth)
        return np.concatenate((frame, history[: -len(frame)]))

    def _create_reader(self, term: dict[str, Any]) -> Callable[[], Any]:
        loop = self._loop
        match kind := term["kind"]:
            case "linear_velocity" | "angular_velocity" | "gravity":
                site = self._model.site(term.get("site", _BASE_SITE))
                on_base = site.bodyid[0] == loop.base
                return (self._create_imu_reader if on_base else self._create_site_reader)(
                    kind, site
                )
            case "orientation" | "euler" | "height":
                return self._create_site_reader(
                    kind, self._model.site(term.get("site", _BASE_SITE))
                )
            case "joint_position":
                at = _as_slice(loop.get_joint_addresses(term.get("joints", loop.driven))[0])
                origin = loop.default[at] * term.get("relative", True)
                return lambda: loop.qpos[at] - origin
            case "joint_velocity":
                dofs = _as_slice(loop.get_joint_addresses(term.get("joints", loop.driven))[1])
                return lambda: loop.qvel[dofs]
            case "last_action":
                lag = term.get("lag", 0)
                return lambda: loop.actions[lag]
            case "command":
                return lambda: loop.command
            case "constant":
                values = np.array(term["values"], float)
                return lambda: values
            case "clock":
                return self._create_clock_reader(term)
        raise ValueError(f"The plain loop has no '{kind}' term.")

    def _create_imu_reader(self, kind: str, site: Any) -> Callable[[], Any]:
        """Return a reader for a site on the base. It uses only `qpos` and `qvel`."""
        loop, turn, mount = self._loop, self._turn.reshape(3, 3), np.zeros((3, 3))
        mujoco.mju_quat2Mat(mount.ravel(), site.quat)
        # A free joint's linear velocity is in the world frame, and its angular velocity in its own.
        velocity_w, spin_b = loop.qvel[loop.base_qvel : loop.base_qvel + 6].reshape(2, 3)
        if kind == "gravity":
            return partial(turn[2].dot, -mount)
        if kind == "angular_velocity":
            return partial(spin_b.dot, mount)
        lever = np.cross(np.eye(3), site.pos)
        return lambda: (velocity_w.dot(turn) + spin_b.dot(lever)).dot(mount)

    def _create_site_reader(self, kind: str, site: Any) -> Callable[[], Any]:
        """Return a reader for any site. It uses MuJoCo's kinematics, which lag the state until recomputed."""
        model, data = self._model, self._data
        self._needs_poses = True
        self._needs_velocities |= kind.endswith("velocity")
        turn, height = data.site_xmat[site.id].reshape(3, 3), data.site_xpos[site.id, 2:]
        body_quat, quat, twist = data.xquat[site.bodyid[0]], np.zeros(4), np.zeros(6)

        def read_local_twist() -> np.ndarray:
            mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_SITE, site.id, twist, 1)
            return twist

        def read_orientation() -> np.ndarray:
            mujoco.mju_mulQuat(quat, body_quat, site.quat)
            return quat

        def read_euler() -> list[float]:
            roll, yaw = math.atan2(turn[2, 1], turn[2, 2]), math.atan2(turn[1, 0], turn[0, 0])
            return [roll, math.asin(min(max(-turn[2, 0], -1), 1)), yaw]

        return {
            "linear_velocity": lambda: read_local_twist()[3:],
            "angular_velocity": lambda: read_local_twist()[:3],
            "gravity": lambda: -turn[2],
            "orientation": read_orientation,
            "euler": read_euler,
            "height": lambda: height,
        }[kind]

    def _create_clock_reader(self, term: dict[str, Any]) -> Callable[[], Any]:
        loop, offsets, frequency_hz = self._loop, term.get("offsets", [0.0]), term["frequency_hz"]
        waves = (math.cos, math.sin) if term.get("order") == "cos_sin" else (math.sin, math.cos)
        parts = [(wave, offset) for wave in waves for offset in offsets]
        rest, rest_below = np.full(len(parts), term.get("rest", 0.0)), term.get("rest_below")

        def read_clock() -> Any:
            if rest_below and math.hypot(*loop.command.tolist()) < rest_below:
                return rest
            cycles = loop.steps * loop.control_s * frequency_hz
            return [wave(math.tau * (cycles + offset)) for wave, offset in parts]

        return read_clock


class PlainLoop:
    """One robot under one policy directory."""

    def __init__(self, directory: Path) -> None:
        self.config = config = tomllib.loads((directory / "policy.toml").read_text("utf-8-sig"))
        self.model = model = build_model(directory, config)
        self.data = data = mujoco.MjData(model)
        self.qpos, self.qvel, self._ctrl = data.qpos, data.qvel, data.ctrl
        self._warnings = data.warning.number
        joints, start, fall = config["joints"], config.get("start", {}), config.get("fall", {})
        names = joints["names"]
        self.driven = config["action"].get("joints", names)
        self.control_s = config["timing"]["control_s"]
        self.substeps = round(self.control_s / model.opt.timestep)
        self.base = model.site(_BASE_SITE).bodyid[0]
        root = model.joint(model.body_jntadr[self.base])
        self.base_qpos, self.base_qvel = int(root.qposadr[0]), int(root.dofadr[0])

        at, dofs = self.get_joint_addresses(names)
        keyframe = model.key(start["keyframe"]).qpos if "keyframe" in start else model.qpos0
        self.default = keyframe.copy()
        self.default[at] = expand_per_joint(joints.get("default"), names, keyframe[at])
        self.start = (keyframe if start.get("pose") == "scene" else self.default).copy()
        self.start[self.base_qpos + 2] = start.get("height_m", self.start[self.base_qpos + 2])
        self._min_height = fall.get("height_share", 0.5) * float(self.start[self.base_qpos + 2])
        self._min_cos_tilt = math.cos(math.radians(fall.get("tilt_deg", 60)))

        # Targets and gains follow the model's joint order, in which the state is usually one slice.
        order = np.argsort(at)
        on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
        actuators = np.array(
            [
                np.flatnonzero(on_joints & (model.actuator_trnid[:, 0] == model.joint(name).id))[0]
                for name in names
            ]
        )
        self._at, self._dofs, self._actuators = (_as_slice(x[order]) for x in (at, dofs, actuators))
        self._pose = self.default[at[order]]
        self._is_pd = joints.get("control") == "pd"
        if self._is_pd:
            gear = (model.actuator_gear[:, 0] * model.actuator_gainprm[:, 0])[actuators]
            self._kp, self._kd, limit = (
                (expand_per_joint(joints.get(key), names, fallback) / gear)[order]
                for key, fallback in (("kp", np.nan), ("kd", np.nan), ("torque_limit", np.inf))
            )
            self._clip_ctrl = _create_clip_function(-abs(limit), abs(limit))

        action, ordered = config["action"], [names[index] for index in order]
        self._slots = _as_slice(np.array([ordered.index(name) for name in self.driven]))
        self._scale = expand_per_joint(action.get("scale"), self.driven)
        self._offset = expand_per_joint(action.get("offset"), self.driven, self._pose[self._slots])
        self._clip_action = _create_clip_function(*action.get("clip", _UNBOUNDED))
        self._clip_target = _create_clip_function(
            expand_per_joint(action.get("target_min"), self.driven, -np.inf),
            expand_per_joint(action.get("target_max"), self.driven, np.inf),
        )
        self._keep = action.get("filter", 0.0)

        ports, options = config.get("network", {}), onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        path = str(directory / ports.get("file", "policy.onnx"))
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        inputs = _move_port_first(self.session.get_inputs(), ports.get("input", "obs"))
        outputs = _move_port_first(self.session.get_outputs(), ports.get("output", "actions"))
        self._inputs = [port.name for port in inputs]
        self._outputs = [port.name for port in outputs[: len(inputs)]]
        self._shapes = [[n if isinstance(n, int) else 1 for n in port.shape] for port in inputs]

        self.reset((0.0, 0.0, 0.0))
        self._observer = Observer(self)

    def get_joint_addresses(self, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the `qpos` and `qvel` indices of the joints in `names`."""
        ids = [self.model.joint(name).id for name in names]
        return self.model.jnt_qposadr[ids], self.model.jnt_dofadr[ids]

    def reset(self, command: Command) -> None:
        """Reset to the start pose, at rest, with `command`."""
        mujoco.mj_resetData(self.model, self.data)
        self.qpos[:] = self.start
        self.command, self.steps, self.target = np.array(command, float), 0, self._pose
        self.actions = (np.zeros(len(self.driven)), np.zeros(len(self.driven)))
        self.history: np.ndarray | None = None
        self.memory = [np.zeros(shape, np.float32) for shape in self._shapes[1:]]

    def save_snapshot(self) -> Snapshot:
        """Return the state between two control steps."""
        physics = np.empty(mujoco.mj_stateSize(self.model, _PHYSICS))
        mujoco.mj_getState(self.model, self.data, physics, _PHYSICS)
        return Snapshot(
            physics, self.command, self.steps, self.target, self.actions, self.history, self.memory
        )

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Restore `snapshot`, from which the run continues bit for bit."""
        physics, self.command, self.steps, self.target, self.actions, self.history, self.memory = (
            snapshot
        )
        mujoco.mj_setState(self.model, self.data, physics, _PHYSICS)
        self._warnings[_DIVERGED] = 0

    def apply_kick(self, velocity_w: np.ndarray) -> None:
        """Add a horizontal velocity to the base, m/s."""
        self.qvel[self.base_qvel : self.base_qvel + 2] += velocity_w

    def observe(self) -> np.ndarray:
        """Return the observation of the current state. Call it once per control step."""
        self.history = self._observer.extend(self.history)
        return self.history[self._observer.order]

    def act(self, obs: np.ndarray) -> np.ndarray:
        """Run the network and set the joint targets. Returns its output before clipping."""
        feeds = dict(zip(self._inputs, (obs.reshape(self._shapes[0]), *self.memory), strict=True))
        output, *self.memory = self.session.run(self._outputs, feeds)
        output = output.ravel()
        action = self._clip_action(output)
        self.actions = (action, self.actions[0])
        target = self._pose.copy()
        target[self._slots] = self._clip_target(self._offset + self._scale * action)
        self.target = self._keep * self.target + (1 - self._keep) * target if self._keep else target
        return output

    def write_ctrl(self) -> None:
        """Set `ctrl` for the next physics step."""
        ctrl = self.target
        if self._is_pd:
            error, speed = ctrl - self.qpos[self._at], self.qvel[self._dofs]
            ctrl = self._clip_ctrl(self._kp * error - self._kd * speed)
        self._ctrl[self._actuators] = ctrl

    def step_physics(self) -> bool:
        """Run the physics steps of one control step. Return False if the robot fell."""
        if self._is_pd:
            for _ in range(self.substeps):
                self.write_ctrl()
                mujoco.mj_step(self.model, self.data)
        else:
            self.write_ctrl()
            mujoco.mj_step(self.model, self.data, self.substeps)
        self.steps += 1
        height, _, x, y = self.qpos[self.base_qpos + 2 : self.base_qpos + 6].tolist()
        return (
            height >= self._min_height
            and 1 - 2 * (x * x + y * y) >= self._min_cos_tilt
            and not self._warnings[_DIVERGED]
        )

    def run_steps(self, steps: int) -> bool:
        """Run the policy for `steps` control steps. Stop and return False if the robot falls."""
        for _ in range(steps):
            self.act(self.observe())
            if not self.step_physics():
                return False
        return True

    def record(self, command: Command, steps: int) -> dict[str, np.ndarray]:
        """Return the arrays of an unpushed trace, for `recaudit check --trace`."""
        self.reset(command)
        rows = []
        for _ in range(steps):
            action = self.act(obs := self.observe())
            self.write_ctrl()
            data = self.data
            rows.append([data.qpos.copy(), data.qvel.copy(), obs, action, data.ctrl.copy()])
            self.step_physics()
        names = ("qpos", "qvel", "obs", "action", "ctrl")
        return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))

    def run_episode(
        self, push: Sizes, probe: Sizes, command: Command | None, rng: np.random.Generator
    ) -> bool:
        """Walk, push, wait, probe and run to the horizon. Return whether the robot survived."""
        self.reset(sample_command(self.config["commands"], rng) if command is None else command)
        if not self.run_steps(round(rng.uniform(*WALK_S) / self.control_s)):
            return False
        self.apply_kick(sample_kick(push, rng))
        if not self.run_steps(DELAY_STEPS):
            return False
        self.apply_kick(sample_kick(probe, rng))
        return self.run_steps(round(HORIZON_S / self.control_s))


def sample_command(ranges: dict[str, Sizes], rng: np.random.Generator) -> Command:
    """Sample a command uniformly from the `commands` table of `policy.toml`."""
    vx, vy, yaw = (rng.uniform(*ranges.get(k, (0, 0))) for k in ("forward", "sideways", "yaw"))
    return vx, vy, yaw


def sample_kick(sizes: Sizes, rng: np.random.Generator) -> np.ndarray:
    """Sample a horizontal velocity, uniform in size and in direction, m/s."""
    size, angle = rng.uniform(*sizes), rng.uniform(0, 2 * math.pi)
    return size * np.array([math.cos(angle), math.sin(angle)])


def _as_slice(index: np.ndarray) -> slice | np.ndarray:
    """Return a consecutive `index` as a slice, which NumPy reads without copying, or else unchanged."""
    if (np.diff(index) == 1).all():
        return slice(int(index[0]), int(index[-1]) + 1)
    return index.astype(np.intp)


def _create_clip_function(low: Any, high: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Return an equivalent of `np.clip` with less overhead, or the identity if there are no bounds."""
    if np.isinf(low).all() and np.isinf(high).all():
        return lambda values: values
    return lambda values: np.minimum(np.maximum(values, low), high)


def _move_port_first(ports: list[Any], name: str) -> list[Any]:
    """Return `ports` with `name` first. The others are recurrent state, paired in order."""
    return sorted(ports, key=lambda port: port.name != name)


def _count_survivors(
    directory: Path, push: Sizes, probe: Sizes, command: Command | None, seed: int, episodes: range
) -> int:
    loop = PlainLoop(directory)
    generators = (np.random.default_rng([seed, episode]) for episode in episodes)
    return sum(loop.run_episode(push, probe, command, rng) for rng in generators)


def survivors(
    policy_dir: str | Path,
    episodes: int,
    push: Sizes,
    probe: Sizes,
    command: Command | None = None,
    seed: int = 0,
    processes: int | None = None,
) -> int:
    """Return the number of episodes that survive both kicks, which is independent of `processes`.

    Without `command`, each episode samples one from the policy's ranges.
    """
    count = partial(_count_survivors, Path(policy_dir), push, probe, command, seed)
    workers = min(processes or os.process_cpu_count() or 1, episodes)
    if workers <= 1:
        return count(range(episodes))
    # Forking a caller that has started JAX's threads can deadlock.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return sum(pool.map(count, [range(first, episodes, workers) for first in range(workers)]))


def main() -> None:
    """Print the survival of one policy as JSON."""
    parser = argparse.ArgumentParser(description="Run the method's episode in plain MuJoCo.")
    parser.add_argument("policy_dir", help="a policy directory")
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--push", type=float, nargs=2, required=True, metavar=("LO", "HI"))
    parser.add_argument("--probe", type=float, nargs=2, required=True, metavar=("LO", "HI"))
    parser.add_argument("--command", type=float, nargs=3, metavar=("VX", "VY", "YAW"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, help="default: one per core")
    settings, start_time = vars(parser.parse_args()), time.perf_counter()
    if settings["episodes"] < 1:
        parser.error("--episodes must be at least 1")
    survived = survivors(**settings)
    result = {"survived": survived, "survival": survived / settings["episodes"]}
    print(json.dumps(settings | result | {"seconds": time.perf_counter() - start_time}, indent=2))


if __name__ == "__main__":
    main()
