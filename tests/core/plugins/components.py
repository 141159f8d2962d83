"""Minimal third-party components that use only the public API."""

import io
import json
import urllib.request
import wave
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, SecretStr
from torch import nn

import fusekit


class LinearEncoder(fusekit.Encoder):
    """Apply a linear layer to the four values of `extract_features`."""

    def __init__(self, *, width: int = 6):
        super().__init__()
        self.width = width
        self.layer = nn.Linear(4, width)

    def prepare(self, value):
        return np.asarray(self.extract_features(value), np.float32)

    def forward(self, batch):
        return self.layer(batch)


class PixelEncoder(LinearEncoder):
    takes = "image"

    def extract_features(self, page):
        return 4 * (1 - np.asarray(page.convert("L").resize((2, 2))).ravel() / 255)


class LetterEncoder(LinearEncoder):
    def extract_features(self, text):
        return [text.count(letter) for letter in "abcd"]


class BoxEncoder(LinearEncoder):
    takes = "words"

    def extract_features(self, words):
        return 4 * np.mean([word.box for word in words], axis=0) if words else np.zeros(4)


class AudioEncoder(LinearEncoder):
    takes = "file"

    def extract_features(self, data):
        with wave.open(io.BytesIO(data)) as sound:
            spectrum = np.abs(np.fft.rfft(np.frombuffer(sound.readframes(256), np.int16)))
        return 4 * spectrum[:128].reshape(4, -1).sum(axis=1) / spectrum.sum()


class AuxiliaryLossFusion(fusekit.Fusion):
    """Concatenate the encodings. Only the auxiliary loss trains `point`, towards 3."""

    def __init__(self, widths):
        super().__init__()
        self.width = sum(widths.values())
        self.point = nn.Parameter(torch.zeros(()))

    def forward(self, encodings, present):
        return fusekit.Fused(
            torch.cat(list(encodings.values()), 1), losses={"auxiliary": (self.point - 3) ** 2}
        )


class BoundingBoxEngine(fusekit.OcrEngine):
    """Return the same word for every page, so that only its box distinguishes pages."""

    def read(self, page):
        box = page.convert("L").point(lambda grey: 255 * (grey < 128)).getbbox()
        return [fusekit.Word("word", tuple(np.divide(box, page.size * 2)))] if box else []


class RemoteEngine(fusekit.OcrEngine):
    """Post pages to a loopback server, and include the API key in error messages."""

    remote = True

    def __init__(self, *, port: Annotated[int, Field(gt=0)], api_key: SecretStr):
        self.url = f"http://127.0.0.1:{port}/?key={api_key.get_secret_value()}"

    def read(self, page):
        page.save(body := io.BytesIO(), "PNG")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(self.url, body.getvalue(), timeout=30) as response:
                return [fusekit.Word(text, (0, 0, 1, 1)) for text in json.load(response)]
        except OSError as error:
            raise RuntimeError(f"{self.url} answered {error}") from error
