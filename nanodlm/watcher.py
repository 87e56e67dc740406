"""Follows each batch's first text as it denoises: on the terminal, and for a GIF."""

from pathlib import Path

import torch
from torch import Tensor

from nanodlm import files, show
from nanodlm.loading import Model
from nanodlm.sampler import Sampler


class Watcher:
    def __init__(self, model: Model, s: Sampler, live: bool) -> None:
        self.model, self.steps, self.live = model, s.total_steps(model), live
        self.greedy_after = 0 if s.repair else self.steps - s.greedy_steps
        self.frames: list[tuple[str, show.Spans]] = []
        self.before: list[int] = []
        self.first = self.step = 1 if model.config.flow else 0  # a flow starts with no tokens
        self.drawn, self.recording = 0, True

    def __call__(self, tokens: Tensor) -> None:
        now = tokens[0].tolist()
        spans = show.changes(self.model.tokenizer.decode, self.before or now, now)
        kind = "greedy step" if self.step > self.greedy_after else "step"
        changed = sum(old != new for old, new in zip(self.before, now))
        title = f"{self.model.name}, {kind} {self.step} of {self.steps}: {changed} changed"
        if self.recording:
            self.frames.append((title, spans))
        if self.live:
            self.drawn = show.redraw(title, spans, self.drawn)
        self.before, self.step = now, self.step + 1
        if self.step > self.steps:
            show.erase(self.drawn)
            self.before, self.step, self.drawn, self.recording = [], self.first, 0, False

    def save_gif(self, path: Path) -> None:
        chosen = torch.linspace(0, len(self.frames) - 1, min(len(self.frames), 128)).round()
        with files.replacing(path) as file:
            show.save_gif(file, [self.frames[int(index)] for index in chosen])
