"""Frame labels. Sources differ in detail, so each label stands for a set of grades."""

import numpy as np

from hitfinder.learn.simulate import Shot, get_true_verdict

__all__ = ["GRADES", "LABELS", "get_allowed_grades", "get_shot_label", "get_verdict_indices"]

GRADES = ("blank", "no-crystal", "weak", "good", "strong")  # DiffraNet's; a blank has no beam
LABELS = {
    "miss": ("blank", "no-crystal"),
    "maybe": ("weak",),
    "hit": ("good", "strong"),
    **{grade: (grade,) for grade in GRADES},
    "diffraction": ("weak", "good", "strong"),
    "faint": ("no-crystal", "weak"),  # a crystal with fewer than four visible spots
}
_VERDICTS = {"blank": 0, "no-crystal": 0, "weak": 1, "good": 2, "strong": 2}
_STRONG_SPOTS = 50


def get_shot_label(shot: Shot) -> str:
    """Return the key of LABELS that describes the ground truth of `shot`."""
    if not shot.lattice_count:
        return "blank" if "beam-off" in shot.artefacts else "no-crystal"
    if shot.visible_count >= _STRONG_SPOTS:
        return "strong"
    return {"miss": "faint", "maybe": "weak", "hit": "good"}[get_true_verdict(shot.visible_count)]


def get_allowed_grades(labels: np.ndarray) -> np.ndarray:
    """Return a boolean array [frame, grade] of the GRADES that each of `labels` allows."""
    rows = [[grade in LABELS[label] for grade in GRADES] for label in labels]
    return np.array(rows, bool).reshape(-1, len(GRADES))


def get_verdict_indices(labels: np.ndarray) -> np.ndarray:
    """Return the lowest verdict that each of `labels` allows: 0 (miss), 1 (maybe) or 2 (hit)."""
    return np.array([_VERDICTS[LABELS[label][0]] for label in labels], int)
