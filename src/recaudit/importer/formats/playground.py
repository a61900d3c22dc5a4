"""The environment's `config.json` that MuJoCo Playground saves beside its checkpoints."""

from typing import Any

from recaudit.importer.accounting import check_keys
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.presets import find_presets
from recaudit.importer.term_names import make_ranges, read_ranges

_HARMLESS = (
    r"episode_length|early_termination|impl|n(a?con|accd|j)max|soft_joint_pos_limit_factor"
    r"|(noise|reward|push|pert)_config|obs_noise|max_foot_height|velocity_kick|kick_\w+"
)


def read_environment(config: Config, context: Context) -> None:
    """Record timing, action scale and commands, and select a Playground preset."""
    draft, commands = context.draft, config["command_config"]
    values: dict[str, Any] = {
        "timing.control_s": config["ctrl_dt"].to_positive(),
        "timing.physics_s": config["sim_dt"].to_positive(),
        "action.scale": config["action_scale"].to_float(),
    }
    ranges = config if config["lin_vel_x"] else commands
    if ranges["lin_vel_x"]:
        values |= read_ranges(ranges, yaw="ang_vel_yaw")
    elif commands["a"]:
        values |= make_ranges(*commands["a"].to_floats(3))
    elif commands["min"] or commands["max"]:
        bounds = zip(commands["min"].to_floats(3), commands["max"].to_floats(3), strict=True)
        for axis, pair in zip(("forward", "sideways", "yaw"), bounds, strict=True):
            values[f"commands.{axis}"] = list(pair)
    if config["Kp"]:
        values["joints.kp"] = config["Kp"].to_float()
    if config["Kd"]:
        damping = [context.scene.model.joint(name).damping[0] for name in context.scene.joints]
        if any(abs(value - config["Kd"].to_float()) > 1e-6 for value in damping):
            draft.warn(
                f"Training set every joint's damping to Kd = {config['Kd'].to_float():g}, and the "
                "scene's differs. Correct the MJCF."
            )
    draft.record(config.file, values)
    defaults = {"action_repeat": 1, "history_len": 1, "restricted_joint_range": False}
    check_keys(config, draft, "the keys of policy.toml", _HARMLESS, defaults)
    check_keys(commands, draft, "commands.*", "a|b|zero_prob")
    if "min" in commands:
        reason = "Playground's task with command_config.min holds the clock at pi at zero command"
        draft.assume(reason, {"terms.clock": {"rest_below": 0.01}})
    elif "restricted_joint_range" in config:
        reason = "Playground's task with restricted_joint_range never stops the clock"
        draft.assume(reason, {"terms.clock": {"rest_below": None}})
    fitting = [name for name in find_presets(context) if name.startswith("playground")]
    if fitting and "observation.terms" not in draft:
        reason = f"the layout that goes with {config.file} and {context.network.input.size} inputs"
        draft.assume(reason, {"preset": fitting[0]})
