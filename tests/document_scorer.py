"""A scorer written from docs/format.md and docs/hashing.md, with no code of fmstream's."""

import itertools
import json
import math
import re
import struct
from datetime import UTC

import mmh3
import numpy as np
from safetensors import safe_open


def text_of(value):
    text = "" if value is None else str(value).strip(" ")
    if re.fullmatch(r"-?[0-9]+\.0+", text):
        return text.split(".")[0]
    return text.lower() if text.lower() in ("true", "false") else text


def pair_code(high, low):
    return mmh3.hash(struct.pack("<Q", high << 32 | low), 0, signed=False)


def features_of(field, fields, row):
    """A list of (code, value)."""
    kind, column = field["kind"], field["columns"][0]
    if kind == "cross":
        found, *others = (features_of(fields[name], fields, row) for name in field["columns"])
        for other in others:
            found = [(pair_code(a, b), x * y) for a, x in found for b, y in other]
        return found
    value, seed = row[column], mmh3.hash(column.strip().casefold(), 0, signed=False)
    if kind in ("id", "tags"):
        items = [value] if kind == "id" else (value or "").split(field["separator"])
        texts = [text for text in map(text_of, items) if text or kind == "id"]
        shares = {text: texts.count(text) * len(texts) ** -0.5 for text in texts}
        return [(mmh3.hash(text, seed, signed=False), x) for text, x in shares.items()]
    if value is None or value != value:
        return [] if kind == "value" else [(0, 1)]
    if kind == "value":
        return [(0, np.clip((value - field["center"]) / field["scale"], -10, 10))]
    if kind == "bins":
        return [(1 + len([edge for edge in field["edges"] if edge <= value]) << 25, 1)]
    time = value.astimezone(UTC)
    return [(1 + (time.hour if kind == "hour" else time.weekday()) << 25, 1)]


def predict(path, rows):
    with safe_open(path, "numpy") as file:
        spec = json.loads(file.metadata()["design"])
        tensors = {name: file.get_tensor(name).astype(float) for name in file.keys()}  # noqa: SIM118
    sizes, fields = spec["sizes"], {f["name"]: f for f in spec["schema"]["fields"]}
    places = {int(slot): place for place, slot in enumerate(tensors["slots"])}
    scales, rank = tensors.get("scales", np.ones((len(sizes), 2))), spec["rank"]
    width = 1 << (rank - 1).bit_length() if rank <= 16 else -(-rank // 16) * 16

    def slot_of(region, code):
        return sum(sizes[:region]) + (code * sizes[region] >> 32)

    def weights(region, slot):
        if slot not in places:
            return 0, np.zeros(tensors["factors"].shape[1])
        linear, factors = (tensors[name][places[slot]] for name in ("linear", "factors"))
        return linear * scales[region, 0], factors * scales[region, 1]

    def pair(f, a, g, b):
        if spec["model"] == "poly2":
            return weights(-1, slot_of(len(fields), pair_code(max(a, b), min(a, b))))[0]
        left, right = weights(f, a)[1], weights(g, b)[1]
        if spec["model"] == "ffm":
            return left[g * width :][:width] @ right[f * width :][:width]
        groups = spec["groups"] or [n * (spec["model"] == "fwfm") for n in range(len(fields))]
        return tensors["meets"][groups[f], groups[g]] * (left @ right)

    for row in rows:
        found = [
            (f, slot_of(f, code), x)
            for f, field in enumerate(fields.values())
            for code, x in features_of(field, fields, row)
        ]
        score = tensors["bias"][0] + sum(weights(f, slot)[0] * x for f, slot, x in found)
        for (f, a, x), (g, b, y) in itertools.combinations(found, 2):
            score += pair(f, a, g, b) * x * y
        score = spec["label_shift"] + spec["label_scale"] * score
        if spec["loss"] == "logistic":
            yield 1 / (1 + math.exp(-score))
        elif spec["loss"] == "poisson":
            yield math.exp(min(score, 40))
        else:
            yield score
