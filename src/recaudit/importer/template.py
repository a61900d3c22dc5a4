"""Write a settings template for a network whose observation layout is unknown."""

import json
from pathlib import Path

from recaudit.errors import RecauditError
from recaudit.importer.context import Context
from recaudit.importer.presets import find_presets
from recaudit.store.files import write_bytes

_EXAMPLES = {
    "timing.control_s": "0.02",
    "action.scale": "0.25",
    "commands.forward": "[-1.0, 1.0]",
    "joints.names": '"scene"',
    "joints.default": '{ ".*" = 0.0, ".*knee.*" = 0.3 }',
    "joints.kp": "100.0",
    "joints.kd": "2.0",
    "joints.armature": "0.01",
    "joints.torque_limit": "50.0",
}

_OPTIONAL = """\
# Optional.
# commands.sideways = [-0.5, 0.5]
# commands.yaw = [-1.0, 1.0]
# action.clip = [-1.0, 1.0]
# observation.history = 5
# observation.stacking = "term"  # or "frame"
"""

_TERMS = """\
# FILL IN the terms in the network's order. They must give {inputs} values. Each takes scale, clip
# and select. Further kinds: orientation (4), euler (3), height (1), accelerometer (3),
# foot_contact, last_target, constant, custom.
# observation.terms = [
#     {{ kind = "linear_velocity" }},  # 3; add site = "NAME" to read it at an IMU
#     {{ kind = "angular_velocity", scale = 1.0 }},  # 3
#     {{ kind = "gravity" }},  # 3
#     {{ kind = "command", scale = [1.0, 1.0, 1.0] }},  # 3
#     {{ kind = "joint_position" }},  # {actions}
#     {{ kind = "joint_velocity", scale = 1.0 }},  # {actions}
#     {{ kind = "last_action" }},  # {actions}
#     {{ kind = "clock", frequency_hz = 1.5, offsets = [0.0] }},  # 2 per offset
# ]
"""


def write_template(context: Context, path: Path) -> RecauditError:
    """Write the template unless `path` exists, and return the error for the caller to raise."""
    network, fitting = context.network, find_presets(context)
    if not (kept := path.exists()):
        write_bytes(path, _render_template(context).encode())
    advice = "No preset has that width. Fill"
    if names := ", ".join(fitting):
        advice = f"If training used one of these layouts, give --preset: {names}. Otherwise fill"
    return RecauditError(
        f"No file describes the network's {network.input.size} inputs. Add its config if there "
        f"is one. {advice} in {path}, which {'was already there' if kept else 'is a new template'}, "
        "and add it to the same command."
    )


def _render_template(context: Context) -> str:
    network, scene = context.network, context.scene
    blocks = [
        "# Uncomment and correct each entry marked FILL IN. The values shown are only examples.\n"
        "# Then add this file to the same `recaudit import` command.\n"
        f"# The network gives {network.output.size} actions. The scene's joints, in its order:\n"
        + "".join(f"#   {json.dumps(name)}\n" for name in scene.controllable)
    ]
    examples = _EXAMPLES | {"start.keyframe": json.dumps(next(iter(scene.keyframes), ""))}
    for key, reason in context.draft.missing.items():
        comment = " ".join(reason.split())
        blocks.append(f"# FILL IN {comment}\n# {key} = {examples.get(key, '')}\n")
    blocks += [_TERMS.format(inputs=network.input.size, actions=network.output.size), _OPTIONAL]
    return "\n".join(blocks)
