"""The run's page: curves, confusion matrix and worst mistakes, in one file with no scripts."""

import base64
import io
import math
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from PIL import Image

import ingest
from jobs.train.job import Job
from jobs.train.validation import Answers

PAGE = "report.html"
MARK = b": training report</title>\n<style>\n  body { font: 15px/1.45 system-ui"
"""Every version of the page holds this mark."""
SCORES = {
    "dice": "Dice",
    "mean_iou": "mean IoU",
    "mean_average_precision": "mean average precision",
    "accuracy": "accuracy",
}
"""A run is judged by the first of these scores that it has."""
_MISTAKES, _PICTURE, _MOST_CLASSES = 24, (256, 256), 25


def score_name(epoch: dict[str, Any]) -> str | None:
    return next((name for name in SCORES if epoch.get(name) is not None), None)


def headline(scores: dict[str, Any], samples: int) -> str | None:
    """Returns the main score in words, if there is one."""
    name = score_name(scores)
    return name and f"{SCORES[name]} {scores[name]:.1%} on {samples:,} samples"


def findings(source: ingest.Source, answers: Answers) -> dict[str, Any]:
    """Returns the confusion matrix and the worst mistakes, as JSON data for the checkpoint."""
    mistakes = [
        {
            "name": source.name(sample := int(answers.ids[row])),
            "picture": _thumbnail(source[sample]["image"]),
            "true": int(answers.true[row]),
            "predicted": int(answers.predicted[row]),
            "score": float(answers.scores[row]),
        }
        for row in answers.worst(_MISTAKES)
    ]
    return {"confusion": answers.confusion(), "mistakes": mistakes}


def page(job: Job, result: dict[str, Any], found: dict[str, Any] | None) -> bytes:
    history, score = result["history"], score_name(best := result.get("best", {}))
    charts = {"Loss": _chart(history, {"loss": "training", "val_loss": "validation"}, "{:.3g}")}
    if score:
        charts[f"Validation {SCORES[score]}"] = _chart(history, {score: "validation"}, "{:.0%}")
    template = files("jobs.train").joinpath("report.html.jinja").read_text("utf-8")
    text = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        job=job,
        result=result,
        score=score and {"name": SCORES[score], "value": best[score]},
        best=best,
        test=(test := result.get("test")) and headline(test, test["samples"]),
        charts=charts,
        matrix=found and found["confusion"] and _matrix(found["confusion"]),
        mistakes=found and [one | {"name": _short(one["name"])} for one in found["mistakes"]],
    )
    return text.encode(errors="replace")


def _short(name: str) -> str:
    """Returns the file's name and its folder's, so that the page reveals no path."""
    return "/".join(name.split("/")[-2:]).lstrip("/")


def _thumbnail(pixels: np.ndarray) -> str:
    picture = Image.fromarray(pixels)
    picture.thumbnail(_PICTURE)
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def _chart(history: list[dict[str, Any]], names: dict[str, str], style: str) -> dict[str, Any]:
    """Lays out a chart of the history. Coordinates are shares of its width and height."""
    lines = {
        title: points
        for name, title in names.items()
        if (points := [(e["epoch"], e[name]) for e in history if e.get(name) is not None])
    }
    most = max([1e-6, *(value for points in lines.values() for _, value in points)])
    unit = 10.0 ** math.floor(math.log10(most / 5))
    step = next(unit * n for n in (1, 2, 5, 10) if 5 * unit * n >= most * (1 - 1e-9))
    steps, last = math.ceil(most / step - 1e-9), history[-1]["epoch"]

    def across(epoch: int) -> float:
        return (epoch - 0.5) / last

    return {
        "lines": {
            title: [(across(epoch), value / step / steps) for epoch, value in points]
            for title, points in lines.items()
        },
        "levels": [(n / steps, style.format(n * step)) for n in range(steps + 1)],
        "epochs": [(across(n), n) for n in range(last, 0, -math.ceil(last / 10))],
        "across": across,
    }


def _matrix(confusion: list[list[int]]) -> dict[str, Any]:
    """Returns the confusion matrix. Of many classes, it keeps those with the most mistakes."""
    true, predicted, counts = np.array(confusion).T
    present = np.union1d(true, predicted)
    wrong = counts * (true != predicted)
    length = present[-1] + 1
    mistakes = np.bincount(true, wrong, length) + np.bincount(predicted, wrong, length)
    shown = np.sort(present[np.argsort(-mistakes[present], kind="stable")[:_MOST_CLASSES]])
    return {
        "shown": shown.tolist(),
        "present": len(present),
        "counts": {(row, column): count for row, column, count in confusion},
        "totals": np.bincount(true, counts, length).astype(int).tolist(),
        "wrong": int(wrong.sum()),
    }
