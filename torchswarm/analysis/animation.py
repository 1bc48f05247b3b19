"""The pendulum's swing-up as a GIF, drawn with Pillow."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

STEP_MILLISECONDS = 50  # Pendulum-v1's time step, so that the animation runs in real time
MAX_TORQUE = 2.0  # Pendulum-v1's action limit, in N·m
_SUPERSAMPLING = 2  # Pillow does not antialias, so frames are drawn at this scale and then reduced
# The sizes for one pendulum, in supersampled pixels.
_PANEL_WIDTH = 220 * _SUPERSAMPLING
_PANEL_HEIGHT = 250 * _SUPERSAMPLING
_ROD_LENGTH = 80 * _SUPERSAMPLING
_FONT_SIZE = 14 * _SUPERSAMPLING
_PROGRESS_BAR_HEIGHT = 4 * _SUPERSAMPLING
_MAX_ARC_DEGREES = 150  # the length of the arc that shows MAX_TORQUE
_UPRIGHT_DEGREES = 270  # Pillow measures angles clockwise from east
# Frames are grayscale, so a fixed white-to-blue palette avoids quantizing the colors of every frame.
_PALETTE = np.linspace((255, 255, 255), (0, 74, 124), 256).round().astype(np.uint8).tobytes()


def save_swing_up(episodes: Mapping[str, Mapping[str, np.ndarray]], path: Path) -> None:
    """Write a GIF of `episodes` side by side, each under its key as the title.

    In an episode, "state0" is the angle from upright and "action0" is the torque.
    """
    background = Image.new("L", (_PANEL_WIDTH * len(episodes), _PANEL_HEIGHT))
    pivots = [(_PANEL_WIDTH * (index + 0.5), _PANEL_HEIGHT * 0.52) for index in range(len(episodes))]
    font = ImageFont.load_default(_FONT_SIZE)
    for title, (x, _) in zip(episodes, pivots, strict=True):
        ImageDraw.Draw(background).text((x, 0.07 * _PANEL_HEIGHT), title, fill=255, font=font, anchor="mm")
    step_count = min(len(episode["state0"]) for episode in episodes.values())
    frames = []
    for step in range(step_count):
        frame = background.copy()
        canvas = ImageDraw.Draw(frame)
        for pivot, episode in zip(pivots, episodes.values(), strict=True):
            _draw_pendulum(canvas, pivot, float(episode["state0"][step]), float(episode["action0"][step]))
        progress_width = frame.width * (step + 1) / step_count
        canvas.rectangle((0, _PANEL_HEIGHT - _PROGRESS_BAR_HEIGHT, progress_width, _PANEL_HEIGHT), fill=90)
        frame = frame.reduce(_SUPERSAMPLING)
        frame.putpalette(_PALETTE)
        frames.append(frame)
    frames[0].save(
        path, save_all=True, append_images=frames[1:], duration=STEP_MILLISECONDS, loop=0, optimize=False
    )


def _draw_pendulum(
    canvas: ImageDraw.ImageDraw, pivot: tuple[float, float], angle: float, torque: float
) -> None:
    """A positive `angle` or `torque` is counterclockwise, as in Gymnasium."""
    if not math.isfinite(angle + torque):
        return
    arc_degrees = -_MAX_ARC_DEGREES * max(-1.0, min(1.0, torque / MAX_TORQUE))
    canvas.arc(
        _get_bounding_box(pivot, 0.35 * _ROD_LENGTH),
        start=_UPRIGHT_DEGREES + min(arc_degrees, 0),
        end=_UPRIGHT_DEGREES + max(arc_degrees, 0),
        fill=100,
        width=_ROD_LENGTH // 14,
    )
    x, y = pivot
    tip = (x - _ROD_LENGTH * math.sin(angle), y - _ROD_LENGTH * math.cos(angle))
    canvas.line((pivot, tip), fill=220, width=_ROD_LENGTH // 12)
    canvas.ellipse(_get_bounding_box(tip, 0.13 * _ROD_LENGTH), fill=255)
    canvas.ellipse(_get_bounding_box(pivot, 0.07 * _ROD_LENGTH), fill=0, outline=255, width=_ROD_LENGTH // 30)


def _get_bounding_box(center: tuple[float, float], radius: float) -> tuple[float, float, float, float]:
    x, y = center
    return x - radius, y - radius, x + radius, y + radius
