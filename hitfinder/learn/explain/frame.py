"""Explaining one frame's verdict, for the default model or a whole-frame network."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from hitfinder.classify.model import PatchModel
from hitfinder.classify.scanner import Scanner
from hitfinder.classify.weights_file import read_weights
from hitfinder.classify.whole_frame import ARCHITECTURES
from hitfinder.classify.whole_frame.model import WholeFrameModel, decode_frame
from hitfinder.config.model import ModelSettings
from hitfinder.errors import InputError
from hitfinder.frame import Verdict
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.explain.candidates import (
    REASONS,
    Candidate,
    explain_candidates,
    match_peak_list,
)
from hitfinder.learn.explain.figure import (
    draw_candidate_figure,
    draw_frame_figure,
    draw_saliency_figure,
)
from hitfinder.learn.explain.saliency import compute_saliency

__all__ = ["Explanation", "explain_frame"]


@dataclass(frozen=True, slots=True)
class Explanation:
    """A frame's verdict in words and as a figure. Only the default model gives `candidates`."""

    summary: str
    figure: Figure
    candidates: list[Candidate]

    def format_lines(self) -> list[str]:
        """Return a table of the candidates, if there are any, followed by the summary."""
        rows = [
            f"{c.ss:8.1f}{c.fs:8.1f}{c.snr:8.1f}{c.format_score():>7}  "
            + REASONS.get(c.reason, "a spot")
            for c in self.candidates
        ]
        return [
            *([f"{'ss':>8}{'fs':>8}{'snr':>8}{'score':>7}"] if rows else []),
            *rows,
            self.summary,
        ]


def explain_frame(run: CalibratedRun, index: int, settings: ModelSettings) -> Explanation:
    """Classify frame `index` of `run` with the model of `settings`, and explain the verdict.

    Raises InputError if the frame is corrupt or `index` is out of range.
    """
    if index >= len(run):
        raise InputError(f"the input has frames 0 to {len(run) - 1}; give --frame one of those")
    (judgement,) = run.judge_frames([index])
    if judgement.verdict is Verdict.CORRUPT:
        raise InputError(f"frame {index} is corrupt ({judgement.reason}); give another --frame")
    image, context, scanner = run.read_image(index), run.get_context(index), Scanner(settings)
    context_features, (scan,), (patches,) = scanner.scan_images([image], context)
    decoded_frame = decode_frame(image, scan.noise.scale, context_features.layout)
    if judgement.verdict is Verdict.UNCLASSIFIED:
        summary = f"frame {index} is unclassified, and kept: {judgement.reason}"
        return Explanation(summary, draw_frame_figure(summary, decoded_frame), [])
    _, maybe, hit = judgement.probabilities
    threshold = run.classifier.get_threshold(context)
    summary = (
        f"frame {index} is a {judgement.verdict}: score {judgement.score:.1f}, and frames are kept "
        f"from {threshold:.1f}; probability of a hit {hit:.0%}, of a maybe {maybe:.0%}"
    )
    if judgement.reason:
        summary += f"; kept against the network: {judgement.reason}"
    if read_weights(settings.name)[0].architecture in ARCHITECTURES:
        model = WholeFrameModel(settings.name)
        saliency_map = compute_saliency(
            model.network, model.preprocess_frame(image, scan, context_features.layout)
        )
        return Explanation(
            summary, draw_saliency_figure(summary, decoded_frame, model.view, saliency_map), []
        )
    candidates = explain_candidates(PatchModel(settings.name), scan, patches, context_features)
    candidates = match_peak_list(candidates, judgement.peaks)
    return Explanation(
        summary, draw_candidate_figure(summary, decoded_frame, candidates), candidates
    )
